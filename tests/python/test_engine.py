"""What serving engines need of a plan: CSR tables, capacity, their own workspace, fixed bits."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

import trunkline as tl
from batches import assert_near_reference, make_batch, to_csr
from tensors import to_numpy, to_torch


def csr_arguments(batch, device):
    pages, indptr = (to_torch(array, device) for array in to_csr(batch))
    return {
        "block_table": pages,
        "seq_lens": to_torch(batch.seq_lens, device),
        "page_indptr": indptr,
    }


def test_a_csr_table_gives_what_rows_do(device):
    first, second = make_batch(pages=64), make_batch(0, (40, 0, 1, 16), pages=64)
    layer, table = to_torch(first, device).layer, csr_arguments(first, device)
    assert_near_reference(to_numpy(tl.paged_attention(*layer, **table)), first)
    plan = tl.plan(*layer, **table)
    assert plan.stats.kv_bytes_saved == tl.plan(*to_torch(first, device)).stats.kv_bytes_saved > 0
    plan.update(**csr_arguments(second, device))
    assert_near_reference(to_numpy(plan.run(*to_torch(second, device).layer)), second)


def test_with_a_capacity_q_may_be_padded(device):
    batch, offsets = make_batch(tokens=8), [0, 2, 2, 5]
    on_device = to_torch(batch, device)
    plan = tl.plan(*on_device, cu_seqlens_q=offsets, capacity=(4, 8))
    out, lse = plan.run(*on_device.layer, return_lse=True)
    assert_near_reference(to_numpy(out[:5]), batch, cu_seqlens_q=offsets)
    assert not out[5:].any()
    assert lse[5:].isneginf().all()


@pytest.mark.parametrize(
    "larger", [make_batch(256, [1] * 5), make_batch(512, [1] * 4)], ids=["requests", "pages"]
)
def test_a_batch_over_the_capacity_leaves_the_old_one_planned(device, larger):
    batch = make_batch(256)
    on_device = to_torch(batch, device)
    plan = tl.plan(*on_device, capacity=(4, 4, 21))
    with pytest.raises(ValueError, match="capacity"):
        plan.update(*to_torch(larger, device).tables)
    assert_near_reference(to_numpy(plan.run(*on_device.layer)), batch)


def test_a_workspace_of_the_reported_size_serves_and_one_byte_less_does_not(device):
    batch = make_batch(1024)
    on_device = to_torch(batch, device)
    size = tl.workspace_bytes(*on_device, num_splits=4)
    memory = torch.full((size + 2,), 0xFF, dtype=torch.uint8, device=device)
    out = tl.paged_attention(*on_device, num_splits=4, workspace=memory[1:-1])
    assert_near_reference(to_numpy(out), batch)
    assert memory[0] == memory[-1] == 0xFF
    assert (memory != 0xFF).any()
    with pytest.raises(ValueError, match=rf"workspace.*\b{size}\b"):
        tl.plan(*on_device, num_splits=4, workspace=memory[2:-1])


def test_the_size_of_a_workspace_follows_the_capacity_and_not_the_values():
    batch = make_batch()
    size = tl.workspace_bytes(*batch)
    assert tl.workspace_bytes(*batch.layer, batch.block_table * 0, batch.seq_lens * 0) == size
    assert tl.workspace_bytes(*batch, capacity=(512, 512)) > size


@pytest.mark.parametrize("dtype", [np.uint8, np.float64, ml_dtypes.bfloat16])
def test_a_workspace_may_have_any_dtype_and_shape(dtype):
    batch = make_batch()
    elements = -(-tl.workspace_bytes(*batch) // np.dtype(dtype).itemsize)
    workspace = np.zeros((1, 1, 1, elements, 1), dtype)
    assert_near_reference(tl.paged_attention(*batch, workspace=workspace), batch)
    assert workspace.view(np.uint8).any()


def test_a_plan_keeps_its_workspace_alive_and_then_lets_it_go():
    batch = make_batch()
    workspace = np.zeros(tl.workspace_bytes(*batch), np.uint8)
    plan, reference = tl.plan(*batch, workspace=workspace), weakref.ref(workspace)
    del workspace
    gc.collect()
    assert reference() is not None
    assert_near_reference(plan.run(*batch.layer), batch)
    del plan
    assert reference() is None


def test_plans_that_take_turns_may_share_a_workspace(device):
    batches = [make_batch(seed=seed) for seed in range(2)]
    on_device = [to_torch(batch, device) for batch in batches]
    workspace = torch.empty(tl.workspace_bytes(*on_device[0]), dtype=torch.uint8, device=device)
    plans = [tl.plan(*each, workspace=workspace) for each in on_device]
    for plan, each, batch in zip(plans, on_device, batches, strict=True):
        assert_near_reference(to_numpy(plan.run(*each.layer)), batch)


def test_batch_invariant_bits_do_not_depend_on_the_batch_or_the_workers(device):
    q, k_cache, v_cache, table, lengths = to_torch(make_batch(2048, (700, 1, 90, 300)), device)

    def first_request(requests, **options):
        arrays = q[:requests], k_cache, v_cache, table[:requests], lengths[:requests]
        out, lse = tl.paged_attention(*arrays, batch_invariant=True, return_lse=True, **options)
        return out[0], lse[0]

    alone = first_request(1)
    for threads, options in ((1, {}), (3, {"share": False}), (2, {"sm_margin": 5})):
        tl.set_num_threads(threads)
        torch.testing.assert_close(first_request(4, **options), alone, rtol=0, atol=0)
    with pytest.raises(ValueError, match="num_splits"):
        first_request(4, num_splits=2)


def test_check_passes_a_good_batch(device):
    assert tl.plan(*to_torch(make_batch(), device)).check() is None
