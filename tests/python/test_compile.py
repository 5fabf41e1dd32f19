"""torch.compile passes through the calls, and changes nothing that a caller can see."""

import gc
import weakref

import numpy as np
import pytest
import torch

import trunkline as tl
from batches import make_batch, make_latent_batch
from formula import draw, rotary_tables
from tensors import to_torch
from trunkline import torch_ops  # noqa: F401 (registers the operators)
from trunkline._arrays import KINDS

# Inductor takes seconds for each graph, so it gets only the tests in which it has a say.
QUICK_BACKENDS = ["eager", "aot_eager"]
BACKENDS = [*QUICK_BACKENDS, "inductor"]

# Where a pool is split into K and V: inside the compiled function, or outside it.
GUARDS_OFFSETS = hasattr(torch._dynamo.variables.TensorVariable, "method_storage_offset")
SPLITS = ["inside", "outside"] if GUARDS_OFFSETS else ["inside"]


@pytest.fixture(autouse=True)
def _no_compiled_code():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def no_recompiling():
    return torch._dynamo.config.patch(error_on_recompile=True)


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True, check_stride=True)


def batch_on(device, *arguments, **options):
    return to_torch(make_batch(*arguments, pages=64, **options), device)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_step_gives_the_values_strides_and_cache_of_eager_code(device, backend):
    def step(plan, q, k, v, k_cache, v_cache, slots, table, lengths):
        q = (2 * q).transpose(0, 1)
        tl.append(k, v, k_cache, v_cache, slots)
        direct = tl.paged_attention(q, k_cache, v_cache, table, lengths, return_lse=True)
        planned = plan.run(q, k_cache, v_cache, scale=0.1, return_lse=True)
        merged = tl.merge(*(torch.stack(parts) for parts in zip(direct, planned, strict=True)))
        return direct, planned, merged, plan.run(q, k_cache, v_cache)

    def results(function):
        q, k_cache, v_cache, table, lengths = batch_on(device, dim=192)
        v_cache = v_cache[..., :128].contiguous()
        plan = tl.plan(q, k_cache, v_cache, table, lengths)
        new = q[:1, :2].clone(), q[:1, 2:4, :128].clone()
        q, slots = q.transpose(0, 1).contiguous(), table[0, 32:33] * 16
        return function(plan, q, *new, k_cache, v_cache, slots, table, lengths), k_cache, v_cache

    assert_same(results(compiled(step, backend)), results(step))


@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.3, "causal": False, "window": (40, 1)},
        {"share": False, "num_splits": 3},
        {"batch_invariant": True, "sm_margin": 1},
    ],
    ids=str,
)
def test_options_and_tables_of_every_kind_arrive(device, options):
    batch = batch_on(device, tokens=5)
    table, lengths = batch.block_table.cpu().numpy(), batch.seq_lens.tolist()

    def attend(*layer):
        return tl.paged_attention(*layer, table, lengths, cu_seqlens_q=[0, 1, 1, 5], **options)

    assert_same(compiled(attend)(*batch.layer), attend(*batch.layer))


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
def test_numpy_numbers_are_numbers(device, backend):
    def attend(q, numbers):
        return tl.attention(q, q, q, **numbers)

    q, function = draw(1, 3, 2, 8, device=device), torch.compile(attend, backend=backend)
    for dim in (8, 3):
        numbers = {"scale": 1 / np.sqrt(dim), "softcap": np.float32(dim), "v_scale": np.sqrt(dim)}
        assert_same(function(q, numbers), attend(q, numbers))


def test_masks_scores_and_fp8_arrive(device):
    def fp32(*shape):
        return 0.5 + draw(*shape, dtype=torch.float32, device=device).abs()

    q, k, v = (draw(2, 9, n, 64, seed=n, device=device).to(torch.float8_e4m3fn) for n in (4, 2, 2))
    mask = {"window": (3, 0), "sink_tokens": 1, "attention_chunk": 6, "pack_gqa": False}
    batch = {"seqused_q": [3, 4], "left_pad": [1, 0], "batch_index": [1, 1]}
    scores = {"softcap": 2, "alibi_slopes": fp32(4), "sink_logits": fp32(4), "q_scale": fp32(2, 2)}
    scores |= {"k_scale": 0.5, "v_scale": fp32(), "tree_mask": fp32(2, 9, 9) > 0.7}

    def attend(plan, q, k, v, lse):
        starts = {"cu_seqlens_q": [0, 4, 9], "cu_seqlens_k": [0, 7, 9]}
        plan.update(None, [9, 8], **batch)
        return (
            tl.attention(q, k, v, seqused_k=[9, 8], **batch, **mask, **scores, lse=lse.mT),
            tl.attention(q[0], k[0], v[0], **starts, return_lse=True),
            tl.paged_attention(q, k, v, None, None, **mask, **scores),
            plan.run(q, k, v, **scores),
        )

    def results(function):
        lse = torch.zeros(2, 4, 9, device=device)
        return function(tl.plan(q, k, v, None, None, **mask), q, k, v, lse), lse

    assert_same(results(compiled(attend)), results(attend))


def test_rotate_and_the_options_of_append_arrive(device):
    tables, positions = rotary_tables(device=device), torch.tensor([5, 1, 7], device=device)

    def write(k, pool):
        rotary = {**tables, "positions": positions, "rotary_interleaved": True}
        scale = k[0, :, 0].float().abs()
        tl.append(k, -k, pool[0], pool[1], positions, k_scale=scale, v_scale=0.5, **rotary)
        tl.rotate(k[:, 1:], **rotary, out=k[:, 1:])
        return tl.rotate(k, **rotary)

    def results(function):
        k, pool = draw(3, 2, 64, device=device), draw(2, 1, 8, 2, 64, device=device)
        pool = pool.to(torch.float8_e4m3fn)
        return function(k, pool), k, pool.float()

    assert_same(results(compiled(write)), results(write))


@pytest.mark.parametrize(
    ("backend", "dynamic"),
    [("eager", False), ("aot_eager", False), ("aot_eager", True), ("inductor", False)],
)
def test_append_in_the_same_call_gives_the_values_strides_and_cache_of_eager_code(
    device, backend, dynamic
):
    tables = rotary_tables(device=device)

    def layer(plan, q, k, v, pool, lengths):
        q, caches, before = q.transpose(1, 2), pool.split([192, 128], -1), pool.clone()
        first = plan.run(q, *caches, k=k, v=v, **tables, return_lse=True)
        between = pool + 1
        tl.paged_attention(q, *caches, None, lengths + 1, k=-k, v=-v)  # only its write is used
        return before, first, between, pool + 2

    def results(function):
        q, pools = draw(2, 8, 1, 192, device=device), draw(2, 2, 40, 2, 320, device=device)
        new = [draw(2, 1, 2, dim, seed=dim, device=device) for dim in (192, 128)]
        lengths = torch.tensor([7, 33], device=device)
        plan = tl.plan(q.transpose(1, 2), *pools[0].split([192, 128], -1), None, lengths)
        return [function(plan, q, *new, pools[index], lengths) for index in (1, 0)], q, pools

    assert_same(results(compiled(layer, backend, dynamic=dynamic)), results(layer))


@pytest.mark.parametrize("backend", BACKENDS)
def test_append_in_the_same_call_to_a_latent(device, backend):
    tables = rotary_tables(device=device)

    def layer(q, joined, latent, rope):
        k = (2 * q.transpose(0, 1)[:1]).transpose(0, 1)
        first = tl.paged_attention(
            q, joined, joined[..., :512], None, None, k=k, v=k[..., :512], **tables
        )
        (q, q_rope), (k, k_rope) = q.split([512, 64], -1), k.split([512, 64], -1)
        apart = {"q_rope": q_rope, "k_rope_cache": rope, "k": k, "v": k, "k_rope": k_rope}
        return first, tl.paged_attention(q, latent, latent, None, None, **apart, **tables)

    def results(function):
        caches = [draw(2, 20, 1, dim, device=device) for dim in (576, 512, 64)]
        return function(draw(2, 4, 576, device=device), *caches), caches

    assert_same(results(compiled(layer, backend)), results(layer))


@pytest.mark.parametrize("backend", BACKENDS)
def test_out_may_be_a_view_or_an_input_itself(device, backend):
    def attend(plan, q, k_cache, v_cache, padded, outs, lses):
        wide = plan.run(q, k_cache, v_cache, out=padded[..., 8:72])
        temporary = -q
        plan.run(temporary, k_cache, v_cache, out=temporary)
        before = q + 1
        plan.run(q, k_cache, v_cache, out=q)
        return wide + 1, temporary, before, tl.merge(outs, lses, out=outs[1])[1]

    def results(function):
        batch = batch_on(device)
        padded = torch.zeros(3, 8, 80, device=device)
        outs = torch.stack([batch.q, -batch.q])
        lses = outs[..., 0].float()
        return function(tl.plan(*batch), *batch.layer, padded, outs, lses), batch.q, padded, outs

    assert_same(results(compiled(attend, backend)), results(attend))


@pytest.mark.parametrize("backend", BACKENDS)
def test_runs_and_updates_keep_their_order(device, backend):
    batch = batch_on(device)

    def steps(plan, layer, table, lengths):
        first = plan.run(*layer)
        plan.update(table, lengths - 100)
        second = plan.run(*layer)
        plan.update(table, lengths)
        third = plan.run(*layer)
        plan.update(table, lengths - 100)  # nothing in the graph uses this one
        return third, second, first

    def results(function):
        plan = tl.plan(*batch.layer, batch.block_table, batch.seq_lens - 200)
        return function(plan, batch.layer, *batch.tables), plan.run(*batch.layer)

    assert_same(results(compiled(steps, backend)), results(steps))


class Layer(torch.nn.Module):
    def forward(self, *layer):
        return self.plan.run(*layer)


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_graph_serves_every_plan_and_batch_size(device, backend):
    layer = Layer()
    function = compiled(layer, backend, dynamic=True)
    for requests in (3, 3, 5, 9):
        batch = batch_on(device, 256, range(1, requests + 1), seed=requests)
        with torch.inference_mode(requests > 3):
            layer.plan = tl.plan(*batch)
        with no_recompiling():
            assert_same(function(*batch.layer), tl.paged_attention(*batch))


def test_two_plans_in_one_graph_are_told_apart(device):
    batch = batch_on(device)
    full, windowed = tl.plan(*batch), tl.plan(*batch, window=(9, 0))

    layer = batch.layer

    def both(first, second):
        return first.run(*layer), second.run(*layer)

    function = compiled(both)
    for plans in ((full, full), (full, windowed), (windowed, full)):
        assert_same(function(*plans), both(*plans))


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
def test_all_sizes_may_be_dynamic(device, backend):
    def step(plan, q, k_cache, v_cache, table, lengths, slots):
        tl.append(q[:, :2], q[:, 2:4], k_cache, v_cache, slots)
        plan.update(table, lengths)
        direct = tl.paged_attention(q, k_cache, v_cache, table, lengths, return_lse=True)
        return plan.run(q, k_cache, v_cache), tl.merge(direct[0][None], direct[1][None])

    function, plan = compiled(step, backend, dynamic=True), tl.plan(*batch_on(device))
    for trunk, requests in ((256, 5), (512, 7)):
        results = []
        for each in (function, step):
            batch = batch_on(device, trunk, range(1, requests + 1))
            with no_recompiling():
                results.append(each(plan, *batch, batch.block_table[:, -1] * 16))
        assert_same(*results)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("split", SPLITS)
def test_inductor_writes_into_a_pool_of_k_and_v_without_copying_it(
    device, monkeypatch, mode, split
):
    def step(plan, q, caches, slots):
        k_cache, v_cache = caches.unbind(1) if split == "inside" else caches
        tl.append(q[:, :2], q[:, 2:4], k_cache, v_cache, slots)
        return plan.run(q, k_cache, v_cache, k=q[:, 4:6], v=q[:, 6:])

    @mode()
    def results(function):
        batch = batch_on(device)
        pool = torch.stack([batch.k_cache, batch.v_cache], 1)
        caches = pool if split == "inside" else (pool[:, 0], pool[:, 1])
        return function(tl.plan(*batch), batch.q, caches, batch.block_table[:, 32] * 16), pool

    expected = results(step)
    addresses, export = [], KINDS[torch.Tensor].export

    def spy(name, array):
        if name in ("k_cache", "v_cache"):
            addresses.append(array.untyped_storage().data_ptr())
        return export(name, array)

    monkeypatch.setattr(KINDS[torch.Tensor], "export", spy)
    out, pool = results(compiled(step, "inductor"))
    assert_same((out, pool), expected)
    assert addresses[-4:] == [pool.data_ptr()] * 4


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("split", SPLITS)
def test_one_function_writes_to_each_layer_of_a_pool(device, split, dynamic):
    """PyTorch alone would write views at the offsets of the first call, or at 0 if they vary."""

    def layer(k, caches, slots, outs):
        k_cache, v_cache = caches.unbind(1) if split == "inside" else caches
        tl.append(k, -k, k_cache.transpose(1, 2), v_cache.transpose(1, 2), slots)
        tl.merge(k[None], k[None, ..., 0], out=outs[len(k) :])
        caches = k_cache.transpose(1, 2), v_cache.transpose(1, 2)
        tl.paged_attention(k[:4], *caches, None, None, k=2 * k[:4], v=k[:4])

    def results(function):
        pool = torch.zeros(3, 4, 2, 3, 16, 8, device=device)
        outs = torch.zeros(3, 10, 3, 8, device=device)
        for index in (1, 2, 0):
            caches = pool[index] if split == "inside" else pool[index].unbind(1)
            k = torch.full((5, 3, 8), index + 1.0, device=device)
            function(k, caches, torch.arange(5, device=device), outs[index])
        return pool, outs

    assert_same(results(compiled(layer, "inductor", dynamic=dynamic)), results(layer))


@pytest.mark.parametrize(
    ("backend", "dynamic"),
    [("eager", False), ("aot_eager", False), ("aot_eager", True), ("inductor", False)],
)
@pytest.mark.parametrize("split", SPLITS)
def test_a_latent_stays_one_array_in_each_layer_of_a_pool(device, split, backend, dynamic):
    batch = to_torch(make_latent_batch(64), device)
    plan, tables, slots = tl.plan(*batch), batch.tables, batch.block_table[:, 4] * 16

    def views(rows):
        return rows[:, :, None], rows[:, :, None, :512]

    def layer(q, caches):
        k_cache, v_cache = views(caches) if split == "inside" else caches
        k = (2 * q.transpose(0, 1)[:1]).transpose(0, 1)
        tl.append(k, k[..., :512], k_cache, v_cache, slots)
        return plan.run(q, k_cache, v_cache), tl.paged_attention(q, k_cache, v_cache, *tables)

    def results(function):
        pool = torch.stack([batch.k_cache[:, :, 0]] * 2)
        layers = [rows if split == "inside" else views(rows) for rows in (pool[1], pool[0])]
        return [function(batch.q, caches) for caches in layers], pool

    assert_same(results(compiled(layer, backend, dynamic=dynamic)), results(layer))


def test_inductor_keeps_v_a_view_of_a_latent_that_it_computes(device):
    batch = to_torch(make_latent_batch(64), device)

    def attend(plan, q, latent):
        latent = (2 * latent.transpose(0, 1)).transpose(0, 1)
        ckv, kpe = latent.split([512, 64], -1)
        apart = plan.run(q[..., :512], ckv, ckv, q_rope=q[..., 512:], k_rope_cache=kpe)
        return plan.run(q, latent, ckv), apart

    arguments = tl.plan(*batch), batch.q, batch.k_cache
    assert_same(compiled(attend, "inductor")(*arguments), attend(*arguments))


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
def test_a_graph_traced_with_v_in_k_also_serves_a_v_of_its_own(device, backend):
    batch = batch_on(device)
    function = compiled(lambda *batch: tl.paged_attention(*batch), backend)
    for cache in (batch.k_cache, batch.v_cache):
        each = batch._replace(v_cache=cache[..., :32])
        assert_same(function(*each), tl.paged_attention(*each))


def test_views_of_one_pool_are_refused_if_pytorch_cannot_guard_their_offsets(monkeypatch):
    monkeypatch.delattr(torch._dynamo.variables.TensorVariable, "method_storage_offset", False)
    k, caches = torch.ones(1, 2, 8), torch.zeros(2, 4, 16, 2, 8).unbind()
    with pytest.raises(Exception, match="Pass the pool"):
        compiled(lambda *arrays: tl.append(*arrays))(k, -k, *caches, torch.tensor([0]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_other_readers_of_a_cache_see_it_before_and_after_append(device, backend):
    def write(k, pool, slots):
        before = pool.clone()
        tl.append(k, -k, pool[0], pool[1], slots)
        return before, pool + 1

    def results(function):
        k, pool = torch.ones(1, 2, 8, device=device), torch.zeros(2, 4, 16, 2, 8, device=device)
        return function(k, pool, torch.tensor([17], device=device)), pool

    assert_same(results(compiled(write, backend)), results(write))


def test_a_plan_lives_as_long_as_its_handle_and_no_longer():
    batch = batch_on("cpu")
    plan, out = tl.plan(*batch), torch.empty_like(batch.q)
    compiled(lambda plan, layer: plan.run(*layer))(plan, batch.layer)
    view, copy, entry = plan._handle.detach(), plan._handle.clone(), weakref.ref(plan)
    del plan
    gc.collect()
    assert entry() is None
    torch.ops.trunkline.run(view, *batch.layer, None, None, out, None, None)
    assert_same(out, tl.paged_attention(*batch))

    del view
    _successor = tl.plan(*batch)
    with pytest.raises(ValueError, match="no plan"):
        torch.ops.trunkline.run(copy, *batch.layer, None, None, out, None, None)


def test_making_or_inspecting_a_plan_breaks_the_graph(device):
    def step(*batch):
        plan = tl.plan(*batch)
        plan.check()
        return plan.run(-batch[0], *batch[1:3]), plan.stats.requests

    batch = batch_on(device)
    assert_same(torch.compile(step, backend="aot_eager")(*batch), step(*batch))
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"outside.the.(compiled|graph)"):
        compiled(step)(*batch)


@pytest.mark.filterwarnings("ignore:.*does not know how to trace")
@pytest.mark.skipif(torch.__version__ < "2.7", reason="a documented error with PyTorch 2.6")
def test_numpy_arrays_in_a_compiled_function_run_eagerly():
    batch = make_batch()
    plan = tl.plan(*batch)
    function = torch.compile(lambda *layer: plan.run(*layer), backend="eager")
    assert np.array_equal(function(*batch.layer), plan.run(*batch.layer))


def test_errors_arrive_and_no_gradient_is_dropped():
    batch = batch_on("cpu")
    function = torch.compile(lambda *batch: tl.paged_attention(*batch), backend="aot_eager")
    with pytest.raises(ValueError, match="seq_lens"):
        function(*batch._replace(seq_lens=-batch.seq_lens))
    batch.q.requires_grad_()
    with torch.no_grad():
        assert_same(function(*batch), tl.paged_attention(*batch))
    with pytest.raises(ValueError, match="q requires grad"):
        function(*batch)


def test_attention_keeps_its_own_names_and_drops_no_gradient():
    arguments = {name: draw(1, 3, 2, 8) for name in "qkv"}
    function = torch.compile(lambda arguments: tl.attention(**arguments), backend="aot_eager")
    with pytest.raises(ValueError, match=r"seqused_k\[0\] is 4"):
        function(arguments | {"seqused_k": [4]})
    with pytest.raises(ValueError, match="alibi_slopes requires grad"):
        function(arguments | {"alibi_slopes": torch.ones(2, requires_grad=True)})


def test_a_model_can_be_exported():
    class Model(torch.nn.Module):
        def forward(self, *batch):
            return tl.paged_attention(*batch, return_lse=True)

    program = torch.export.export(Model(), tuple(batch_on("cpu")), strict=False)
    batch = batch_on("cpu", seed=1)
    assert_same(program.module()(*batch), Model()(*batch))


def test_an_exported_model_appends():
    class Model(torch.nn.Module):
        def forward(self, q, k, pool):
            return tl.paged_attention(q, pool[0], pool[1], None, None, k=k, v=-k)

    def results(function):
        pool = draw(2, 3, 9, 2, 8)
        return function(q, k, pool), pool

    q, k = draw(3, 4, 8), draw(3, 2, 8, seed=1)
    program = torch.export.export(Model(), (q, k, draw(2, 3, 9, 2, 8)), strict=False)
    for each in (program, program.run_decompositions()):
        assert_same(results(each.module()), results(Model()))


@pytest.mark.parametrize(
    "name", ["paged_attention", "attention", "run", "update", "merge", "append", "rotate"]
)
def test_operators_pass_opcheck(device, name):
    batch = batch_on(device)
    batch = batch._replace(k_cache=batch.k_cache.nan_to_num(), v_cache=batch.v_cache.nan_to_num())
    q, handle = batch.q, tl.plan(*batch)._handle
    layer, tables = (*batch.layer, None, None), (*batch.tables, None, None)
    results = torch.zeros_like(q), torch.zeros(3, 8, device=device)
    options = True, [-1, -1], True, 0, False, 0, None
    arguments = {
        "paged_attention": (*layer, *tables, *results, None, *options),
        "attention": (
            q,
            batch.k_cache[:3],
            batch.v_cache[:3],
            *[None] * 6,
            *results,
            None,
            *options,
        ),
        "rotate": (
            q,
            results[0],
            *rotary_tables(device=device).values(),
            True,
            batch.seq_lens % 64,
        ),
        "run": (handle, *layer, *results, 0.2),
        "update": (handle, *tables),
        "merge": (torch.stack([q, -q]), torch.rand(2, 3, 8, device=device), *results),
        "append": (q[:, :2].clone(), -q[:, :2], *batch.layer[1:], torch.arange(3, device=device)),
    }
    report = torch.library.opcheck(getattr(torch.ops.trunkline, name).default, arguments[name])
    assert set(report.values()) == {"SUCCESS"}


def test_inductor_would_not_record_a_plan_in_a_cuda_graph():
    batch = batch_on("cpu")
    handle = tl.plan(*batch)._handle
    # Inductor moves a CPU input to the GPU, and records its users, if it has no dimensions.
    assert (handle.device.type, handle.ndim) == ("cpu", 1)
    if hasattr(torch.Tag, "cudagraph_unsafe"):
        assert torch.Tag.cudagraph_unsafe in torch.ops.trunkline.run.default.tags
        assert torch.Tag.cudagraph_unsafe in torch.ops.trunkline.update.default.tags
