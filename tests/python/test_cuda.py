"""Streams, graphs and devices, which need a real GPU."""

import pytest
import torch

import trunkline as tl
from batches import assert_near_reference, make_batch
from tensors import to_numpy, to_torch


def stall():
    """Keeps the current stream busy for tens of milliseconds, so that the host runs ahead."""
    torch.cuda._sleep(100_000_000)


def test_runs_on_the_current_stream(cuda):
    batches = [make_batch(seed=seed) for seed in range(2)]
    outs = []
    for batch in batches:
        q, k_cache, v_cache, *tables = to_torch(batch, cuda)
        late_q = torch.full_like(q, torch.nan)
        plan = tl.plan(q, k_cache, v_cache, *tables)
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            stall()
            out = plan.run(late_q.copy_(q), k_cache, v_cache).clone()
        outs.append((out, plan, q, late_q, k_cache, v_cache))
    torch.cuda.synchronize()
    for batch, (out, *_kept_alive) in zip(batches, outs, strict=True):
        assert_near_reference(to_numpy(out), batch)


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


def test_a_graph_replays_after_other_work_and_refuses_a_stale_plan(cuda):
    batch = make_batch(512, (1, 9))
    on_gpu = to_torch(batch, cuda)
    plan = tl.plan(*on_gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = plan.run(*on_gpu.layer)

    tl.paged_attention(*to_torch(make_batch(512, [5] * 512), cuda))
    bystanders = [torch.full((1 << power,), torch.nan, device=cuda) for power in range(8, 24)]
    with pytest.raises(ValueError, match="graph"):
        plan.update(*on_gpu.tables)
    on_gpu.q.neg_()
    graph.replay()
    assert_near_reference(to_numpy(out), batch._replace(q=-batch.q))
    assert all(tensor.isnan().all() for tensor in bystanders)


def test_a_cache_on_another_device_is_an_error(cuda):
    batch = to_torch(make_batch())
    with pytest.raises(ValueError, match="k_cache"):
        tl.paged_attention(*batch._replace(q=batch.q.to(cuda)))


def test_every_gpu_works_while_the_first_is_current(cuda):
    batch = make_batch(dim=256)
    for index in range(torch.cuda.device_count()):
        out = tl.paged_attention(*to_torch(batch, f"{cuda}:{index}"))
        assert (out.device.index, torch.cuda.current_device()) == (index, 0)
        assert_near_reference(to_numpy(out), batch)
