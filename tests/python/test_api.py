"""Each function and option reaches the library, and results come back as documented."""

import importlib.metadata

import numpy as np
import pytest
import torch

import trunkline as tl
from batches import assert_near_reference, make_batch, reference
from tensors import to_numpy, to_torch


def test_returns_the_output_alone_by_default(device):
    batch = make_batch()
    out = tl.paged_attention(*to_torch(batch, device))
    assert (out.shape, out.dtype, out.device.type) == ((3, 8, 64), torch.float16, device)
    assert_near_reference(to_numpy(out), batch)


def test_lse_is_fp32_and_an_empty_request_gives_minus_infinity(device):
    batch = make_batch(0, (5, 0, 9))
    out, lse = tl.paged_attention(*to_torch(batch, device), return_lse=True)
    assert lse.dtype == torch.float32
    np.testing.assert_allclose(to_numpy(lse), reference(batch)[1], atol=1e-5)
    assert lse[1].isneginf().all()
    assert not out[1].any()


def test_a_batch_of_zero_gives_empty_arrays(device):
    out, lse = tl.paged_attention(*to_torch(make_batch(0, ()), device), return_lse=True)
    assert (out.shape, lse.shape) == ((0, 8, 64), (0, 8))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale": 0.3},
        {"causal": False},
        {"window": (9, 0)},
        {"causal": False, "window": (4, 1)},
    ],
    ids=str,
)
def test_options_change_the_result_as_in_the_formula(device, options):
    batch = make_batch(0, (7, 20, 30), tokens=9)
    offsets = np.array([0, 4, 4, 9])
    out = tl.paged_attention(
        *to_torch(batch, device), cu_seqlens_q=to_torch(offsets, device), **options
    )
    assert_near_reference(to_numpy(out), batch, cu_seqlens_q=offsets, **options)


def test_the_output_takes_the_dim_of_v(device):
    batch = make_batch()
    batch = batch._replace(v_cache=batch.v_cache[..., :24])
    assert_near_reference(to_numpy(tl.paged_attention(*to_torch(batch, device))), batch)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_out_is_written_and_returned(device, dtype):
    batch = make_batch()
    out = torch.full((3, 8, 64), torch.nan, dtype=dtype, device=device)
    assert tl.paged_attention(*to_torch(batch, device), out=out) is out
    assert_near_reference(to_numpy(out), batch)


def test_a_plan_runs_as_the_single_call_does(device):
    batch = to_torch(make_batch(), device)
    options = {"window": (400, 0), "num_splits": 3}
    out = torch.empty_like(batch.q)
    planned = tl.plan(*batch, **options).run(*batch.layer, scale=0.2, out=out, return_lse=True)
    direct = tl.paged_attention(*batch, **options, scale=0.2, return_lse=True)
    assert planned[0] is out
    torch.testing.assert_close(planned, direct, rtol=0, atol=0)


def test_update_takes_another_batch(device):
    plan = tl.plan(*to_torch(make_batch(pages=64), device))
    batch, offsets = make_batch(256, (3, 40), tokens=5, pages=64), np.array([0, 2, 5])
    on_device = to_torch(batch, device)
    plan.update(*on_device.tables, cu_seqlens_q=to_torch(offsets, device))
    assert (plan.stats.requests, plan.stats.query_tokens) == (2, 5)
    assert_near_reference(to_numpy(plan.run(*on_device.layer)), batch, cu_seqlens_q=offsets)


def test_stats_and_text_show_the_sharing(device):
    batch = to_torch(make_batch(512, (1, 20, 70)), device)
    token_bytes = 2 * 2 * 64 * 2
    plan = tl.plan(*batch)
    assert plan.stats.kv_bytes_read == (512 + 91) * token_bytes
    assert plan.stats.kv_bytes_saved == 2 * 512 * token_bytes
    assert "512 tokens shared by 3 requests" in str(plan)
    assert tl.plan(*batch, share=False).stats.kv_bytes_saved == 0
    assert tl.plan(*batch, num_splits=8).stats.work_items > plan.stats.work_items


def test_merging_two_halves_gives_the_whole(device):
    batch = make_batch(256, (16, 50))
    q, k_cache, v_cache, table, lengths = to_torch(batch, device)
    halves = [(table[:, :8], torch.full_like(lengths, 128)), (table[:, 8:], lengths - 128)]
    states = [tl.paged_attention(q, k_cache, v_cache, *half, return_lse=True) for half in halves]
    outs, lses = (torch.stack(parts) for parts in zip(*states, strict=True))

    out, lse = tl.merge(outs, lses)
    assert_near_reference(to_numpy(out), batch)
    np.testing.assert_allclose(to_numpy(lse), reference(batch)[1], atol=1e-5)

    given = torch.empty_like(out)
    assert tl.merge(outs, lses, out=given)[0] is given
    assert torch.equal(given, out)


def test_append_converts_as_pytorch_does(device):
    k, v = torch.randn(2, 3, 2, 64, device=device)
    caches = torch.zeros(2, 4, 16, 2, 64, dtype=torch.bfloat16, device=device)
    expected = caches.clone()
    expected[:, [3, 0], [15, 1]] = torch.stack([k, v])[:, [0, 2]].bfloat16()
    tl.append(k, v, *caches, torch.tensor([63, -1, 1], device=device))
    assert torch.equal(caches, expected)


def test_info_follows_the_settings():
    assert tl.info().version == tl.__version__ == importlib.metadata.version("trunkline")
    tl.set_num_threads(3)
    assert tl.info().threads == 3
    for isa in tl.info().isas:
        tl.set_isa(isa)
        assert tl.info().isa == tl.plan(*make_batch()).stats.kernel == isa
