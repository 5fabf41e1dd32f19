"""Streams, graphs and devices, which need a real GPU."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import trunkline as tl
from batches import Batch, assert_near_reference, make_batch, to_csr
from gpu import capture, stall, without_waiting
from tensors import to_numpy, to_torch

REQUESTS, TOKENS, WIDTH, PAGES = 8, 16, 256, 1300


def padded(trunk, suffixes, seed=0, tokens=REQUESTS):
    """A batch in arrays of fixed shapes, as an engine keeps for its graphs."""
    batch = make_batch(trunk, suffixes, tokens=tokens, pages=PAGES, seed=seed)
    requests, width = batch.block_table.shape
    margins = (0, REQUESTS - requests), (0, WIDTH - width)
    table = np.pad(batch.block_table, margins, constant_values=-1)
    return batch._replace(block_table=table, seq_lens=np.pad(batch.seq_lens, margins[0]))


def changing_batches(tokens=REQUESTS):
    shapes = (64, [0] * 8), (0, [4000] * 5), (2048, [1, 300, 17]), (0, [9])
    return [padded(*shape, seed, tokens) for seed, shape in enumerate(shapes)]


def overwrite(buffers, arrays):
    for buffer, array in zip(buffers, arrays, strict=True):
        buffer.copy_(to_torch(array))


def side_stream(device=None):
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    return stream


def test_runs_on_the_current_stream(cuda):
    batches = [make_batch(seed=seed) for seed in range(2)]
    outs = []
    for batch in batches:
        arrays = to_torch(batch, cuda)
        late = Batch(*(torch.zeros_like(array) for array in arrays))
        with torch.cuda.stream(side_stream()):
            stall()
            for target, array in zip(late, arrays, strict=True):
                target.copy_(array)
            plan = tl.plan(*late)
            results = plan.run(*late.layer).clone(), tl.paged_attention(*late).clone()
        outs.append((results, plan, arrays, late))
    torch.cuda.synchronize()
    for batch, (results, *_kept_alive) in zip(batches, outs, strict=True):
        for out in results:
            assert_near_reference(to_numpy(out), batch)


def test_calls_on_one_plan_take_turns_across_streams(cuda):
    batches = [make_batch(seed=seed) for seed in range(2)]
    first, second = (to_torch(batch, cuda) for batch in batches)
    plan, slow, fast = tl.plan(*first), side_stream(), side_stream()
    with torch.cuda.stream(slow):
        stall()
        outs = [plan.run(*first.layer)]
    with torch.cuda.stream(fast):
        plan.update(*second.tables)
        outs.append(plan.run(*second.layer))
    torch.cuda.synchronize()
    for batch, out in zip(batches, outs, strict=True):
        assert_near_reference(to_numpy(out), batch)


def test_stats_and_check_wait_for_a_replay_on_the_current_stream(cuda):
    batch = to_torch(make_batch(), cuda)
    plan = tl.plan(*batch)
    replay = capture(lambda: plan.update(*batch.tables))
    with torch.cuda.stream(side_stream()):
        stall()
        batch.seq_lens.zero_()
        replay()
        assert plan.stats.kv_bytes_read == 0
        stall()
        batch.seq_lens.fill_(-1)
        replay()
        with pytest.raises(ValueError, match="seq_lens"):
            plan.check()


def test_host_tables_may_be_overwritten_while_the_gpu_is_behind(cuda):
    batches = [make_batch(seed=seed) for seed in range(4)]
    layers = [to_torch(batch, cuda).layer for batch in batches]
    table, lengths = (to_torch(array).pin_memory() for array in batches[0].tables)
    plan = tl.plan(*layers[0], table, lengths)
    stall()
    outs = []
    for batch, layer in zip(batches, layers, strict=True):
        plan.update(table.copy_(to_torch(batch.block_table)), lengths)
        table.fill_(-1)
        outs.append(plan.run(*layer))
    for batch, out in zip(batches, outs, strict=True):
        assert_near_reference(to_numpy(out), batch)


def test_a_step_waits_for_nothing(cuda):
    batch, offsets = make_batch(tokens=5), np.array([0, 1, 1, 5])
    on_gpu, cu_seqlens_q = to_torch(batch, cuda), to_torch(offsets, cuda)
    plan = tl.plan(*on_gpu, cu_seqlens_q=cu_seqlens_q, capacity=(3, 5))

    def step():
        plan.update(*on_gpu.tables, cu_seqlens_q=cu_seqlens_q)
        return plan.run(*on_gpu.layer), tl.paged_attention(*on_gpu, cu_seqlens_q=cu_seqlens_q)

    for out in without_waiting(step):
        assert_near_reference(to_numpy(out), batch, cu_seqlens_q=offsets)


@pytest.mark.parametrize("captured", ["update_and_run", "run", "plan_and_run", "paged_attention"])
@pytest.mark.parametrize("kernel", [None, "sm80"])
def test_one_graph_serves_batches_that_change_completely(cuda, kernel, captured):
    tl.set_gpu_kernel(kernel)
    batches = changing_batches()
    buffers = to_torch(batches[0], cuda)
    plan = tl.plan(*buffers, capacity=(REQUESTS, REQUESTS))

    def step():
        if captured == "paged_attention":
            return tl.paged_attention(*buffers)
        if captured == "update_and_run":
            plan.update(*buffers.tables)
        return (tl.plan(*buffers) if captured == "plan_and_run" else plan).run(*buffers.layer)

    step()
    replay = capture(step)
    for batch in reversed(batches):
        overwrite(buffers, batch)
        if captured == "run":
            plan.update(*buffers.tables)
        assert_near_reference(to_numpy(replay()), batch)


def test_a_graph_takes_a_csr_table_padded_queries_and_a_workspace(cuda):
    batches = changing_batches(TOKENS)
    counts = [2] * 8, [1, 5, 0, 3, 1, 0, 0, 0], [1] * 3 + [0] * 5, [9] + [0] * 7
    *layer, lengths = (to_torch(array, cuda) for array in (*batches[0].layer, batches[0].seq_lens))
    pages = torch.zeros(REQUESTS * WIDTH, dtype=torch.int32, device=cuda)
    indptr, offsets = torch.zeros(2, REQUESTS + 1, dtype=torch.int32, device=cuda)
    tables = {"block_table": pages, "seq_lens": lengths.zero_()}
    tables |= {"page_indptr": indptr, "cu_seqlens_q": offsets}
    size = tl.workspace_bytes(*layer, **tables, capacity=(REQUESTS, TOKENS))
    workspace = torch.full((size,), 0xFF, dtype=torch.uint8, device=cuda)
    plan = tl.plan(*layer, **tables, capacity=(REQUESTS, TOKENS), workspace=workspace)

    def step():
        plan.update(**tables)
        return plan.run(*layer, return_lse=True)

    step()
    replay = capture(step)
    for batch, queries in zip(batches, counts, strict=True):
        (used, starts), ends = to_csr(batch), np.cumsum([0, *queries])
        buffers = *layer, lengths, pages[: len(used)], indptr, offsets
        overwrite(buffers, (*batch.layer, batch.seq_lens, used, starts, ends))
        out, lse = replay()
        plan.check()
        assert_near_reference(to_numpy(out[: ends[-1]]), batch, cu_seqlens_q=ends)
        assert not out[ends[-1] :].any()
        assert lse[ends[-1] :].isneginf().all()


def test_a_graph_outlives_its_plan_and_other_work(cuda):
    batch = make_batch(512, (1, 9))
    on_gpu, larger = to_torch(batch, cuda), to_torch(make_batch(512, [5] * 512), cuda)
    plans = [tl.plan(*on_gpu)]
    replay = capture(lambda: plans[0].run(*on_gpu.layer))
    with pytest.raises(ValueError, match="graph"):
        plans[0].update(larger.block_table * 0, larger.seq_lens)
    plans.clear()
    gc.collect()

    tl.plan(*larger).run(*larger.layer)
    bystanders = [torch.full((1 << power,), torch.nan, device=cuda) for power in range(8, 24)]
    on_gpu.q.neg_()
    assert_near_reference(to_numpy(replay()), batch._replace(q=-batch.q))
    assert all(tensor.isnan().all() for tensor in bystanders)


def test_what_a_graph_cannot_hold_is_refused_and_the_capture_goes_on(cuda):
    batch = make_batch()
    on_gpu = to_torch(batch, cuda)
    plan = tl.plan(*on_gpu)

    def step():
        for call in (plan.check, lambda: plan.stats, lambda: plan.update(*batch.tables)):
            with pytest.raises(ValueError, match="graph"):
                call()
        return plan.run(*on_gpu.layer)

    assert_near_reference(to_numpy(capture(step)()), batch)


def test_a_q_that_disagrees_with_the_plan_is_an_error(cuda):
    plan = tl.plan(*to_torch(make_batch(256, [1] * 4, pages=64), cuda))
    with pytest.raises(ValueError, match=r"\bq\b"):
        plan.run(*to_torch(make_batch(256, [1] * 5, pages=64), cuda).layer)


@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        ("block_table", (1, 33), 2**31 - 1),
        ("block_table", (1, 0), -1),
        ("seq_lens", 1, -1),
        ("seq_lens", 1, 2**20),
    ],
)
def test_a_bad_value_on_the_gpu_spoils_one_request_and_check_names_it(cuda, name, index, value):
    good, bad = make_batch(), make_batch()
    getattr(bad, name)[index] = value
    with pytest.raises(ValueError) as on_the_host:
        tl.plan(*bad)
    on_gpu = to_torch(bad, cuda)
    plan = tl.plan(*on_gpu)
    out, lse = plan.run(*on_gpu.layer, return_lse=True)
    assert out[1].isnan().all() and lse[1].isnan().all()
    others = Batch(good.q[::2], good.k_cache, good.v_cache, *(each[::2] for each in good.tables))
    assert_near_reference(to_numpy(out[::2]), others)
    with pytest.raises(ValueError) as on_the_gpu:
        plan.check()
    assert str(on_the_gpu.value) == str(on_the_host.value)

    plan.update(*to_torch(good, cuda).tables)
    plan.check()
    assert_near_reference(to_numpy(plan.run(*on_gpu.layer)), good)


@pytest.mark.parametrize("offsets", [[0, 2, 1, 3], [0, 1, 2, 4]], ids=["falling", "too_many"])
def test_bad_query_offsets_on_the_gpu_spoil_every_row(cuda, offsets):
    batch = to_torch(make_batch(), cuda)
    plan = tl.plan(*batch, cu_seqlens_q=torch.tensor(offsets, device=cuda), capacity=(3, 3))
    assert plan.run(*batch.layer).isnan().all()
    with pytest.raises(ValueError, match="cu_seqlens_q"):
        plan.check()


@pytest.mark.parametrize("kernel", [None, "sm80"])
@pytest.mark.parametrize("dim", [64, 256])
def test_the_kernel_that_info_names_is_the_one_that_runs(cuda, kernel, dim):
    tl.set_gpu_kernel(kernel)
    batch = make_batch(1024, range(1, 40), dim=dim)
    on_gpu = to_torch(batch, cuda)
    plan = tl.plan(*on_gpu)
    assert plan.stats.kernel == tl.info().gpus[0].kernel
    assert kernel in (None, plan.stats.kernel)
    assert_near_reference(to_numpy(plan.run(*on_gpu.layer)), batch)


def test_a_margin_leaves_sms_free(cuda):
    batch, sms = make_batch(4096, range(1, 9)), tl.info().gpus[0].sms
    on_gpu = to_torch(batch, cuda)
    plan = tl.plan(*on_gpu, sm_margin=sms - 2)
    assert 0 < plan.stats.workers <= 2
    assert_near_reference(to_numpy(plan.run(*on_gpu.layer)), batch)
    with pytest.raises(ValueError, match="sm_margin"):
        tl.plan(*on_gpu, sm_margin=sms)


def test_threads_work_at_once_on_their_own_streams_and_gpus(cuda):
    gpus = [index for index, gpu in enumerate(tl.info().gpus) if gpu.supported]

    def work(seed):
        batch, device = make_batch(1024, seed=seed), f"{cuda}:{gpus[seed % len(gpus)]}"
        on_gpu = to_torch(batch, device)
        with torch.cuda.stream(side_stream(device)):
            plan, outs = tl.plan(*on_gpu), []
            for _ in range(20):
                plan.update(*on_gpu.tables)
                outs += [plan.run(*on_gpu.layer), tl.paged_attention(*on_gpu)]
            assert all(torch.equal(out, outs[0]) for out in outs)
            assert_near_reference(to_numpy(outs[0]), batch)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


@pytest.mark.parametrize("name", ["k_cache", "workspace"])
def test_an_array_on_another_device_is_an_error(cuda, name):
    batch = to_torch(make_batch(), cuda)
    on_cpu = {"k_cache": batch.k_cache.cpu(), "workspace": torch.empty(1 << 24)}
    with pytest.raises(ValueError, match=name):
        tl.paged_attention(**batch._asdict() | {name: on_cpu[name]})


def test_every_gpu_works_while_the_first_is_current(cuda):
    batch = make_batch(dim=256)
    for index in (index for index, gpu in enumerate(tl.info().gpus) if gpu.supported):
        on_gpu = to_torch(batch, f"{cuda}:{index}")
        plan = tl.plan(*on_gpu)
        plan.check()
        for out in (tl.paged_attention(*on_gpu), plan.run(*on_gpu.layer)):
            assert (out.device.index, torch.cuda.current_device()) == (index, 0)
            assert_near_reference(to_numpy(out), batch)


def test_a_table_on_another_gpu_is_an_error(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    batch = to_torch(make_batch(), cuda)
    with pytest.raises(ValueError, match="block_table"):
        tl.paged_attention(*batch._replace(block_table=batch.block_table.to("cuda:1")))


def test_reduce_overhead_uses_the_plan_and_the_table_of_each_call(cuda):
    def step(plan, q, k_cache, v_cache, table, lengths):
        direct = tl.paged_attention(-q, k_cache, v_cache, table, lengths)
        return -plan.run(-q, k_cache, v_cache), -direct

    torch.compiler.reset()
    function = torch.compile(step, mode="reduce-overhead", fullgraph=True)
    # The first calls warm up and record; the later ones replay.
    for batch in changing_batches() * 2:
        on_gpu = to_torch(batch, cuda)
        torch.compiler.cudagraph_mark_step_begin()
        for out in function(tl.plan(*on_gpu), *on_gpu):
            assert_near_reference(-to_numpy(out), batch._replace(q=-batch.q))


def test_a_graph_of_ones_own_captures_a_compiled_step(cuda):
    batches = changing_batches()
    buffers = to_torch(batches[0], cuda)
    plan = tl.plan(*buffers, capacity=(REQUESTS, REQUESTS))

    def step(plan, q, k_cache, v_cache, table, lengths):
        plan.update(table, lengths)
        return plan.run(-q, k_cache, v_cache)

    torch.compiler.reset()
    function = torch.compile(step, fullgraph=True)
    function(plan, *buffers)
    replay = capture(lambda: function(plan, *buffers))
    for batch in reversed(batches):
        overwrite(buffers, batch)
        assert_near_reference(to_numpy(replay()), batch._replace(q=-batch.q))
