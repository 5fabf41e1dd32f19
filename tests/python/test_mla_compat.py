"""The drop-in modules for FlashMLA and for vLLM's CPU operator."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

import trunkline as tl
from batches import assert_near_reference, make_latent_batch, reference
from gpu import capture, without_waiting
from tensors import to_numpy, to_torch
from trunkline.compat import vllm_cpu
from trunkline.compat.flash_mla import FlashMLASchedMeta, flash_mla_with_kvcache, get_mla_metadata


def flash_arguments(batch, device="cpu"):
    q, k_cache, v_cache, table, lengths = to_torch(batch, device)
    return {
        "q": q.unflatten(0, (len(lengths), -1)),
        "k_cache": k_cache,
        "block_table": table,
        "cache_seqlens": lengths,
        "head_dim_v": v_cache.shape[-1],
        "tile_scheduler_metadata": get_mla_metadata()[0],
    }


def assert_flash_results(results, batch, causal=False, scale=None):
    out, lse = results
    requests, tokens, heads, _ = out.shape
    options = {"cu_seqlens_q": np.arange(requests + 1) * tokens, "causal": causal, "scale": scale}
    assert_near_reference(to_numpy(out.flatten(0, 1)), batch, **options)
    expected = reference(batch, **options)[1].reshape(requests, tokens, heads).swapaxes(1, 2)
    assert (lse.dtype, lse.is_contiguous()) == (torch.float32, True)
    np.testing.assert_allclose(
        to_numpy(lse), np.where(expected == -np.inf, np.inf, expected), 1e-5, 1e-5
    )


@pytest.mark.parametrize(("tokens", "causal"), [(1, False), (3, False), (3, True)])
@pytest.mark.parametrize("heads", [(16, 1), (6, 2)], ids=str)
def test_flash_mla_with_empty_rows(device, heads, tokens, causal):
    batch = make_latent_batch(0, (70, 0, 2), tokens=3 * tokens, heads=heads)
    out, lse = flash_mla_with_kvcache(**flash_arguments(batch, device), causal=causal)
    assert (lse[1] == math.inf).all()
    assert_flash_results((out, lse), batch, causal)


def test_both_forms_of_the_metadata(device):
    batch = make_latent_batch(64, tokens=6)
    *arguments, _ = flash_arguments(batch, device).values()
    current, older = get_mla_metadata(), get_mla_metadata(arguments[3], 32, num_heads_k=1)
    assert current == (FlashMLASchedMeta(), None)
    assert [(t.shape, t.dtype, t.device.type) for t in older] == [
        (shape, torch.int32, device) for shape in ((1, 8), (4,))
    ]
    for pair in (current, older):
        results = flash_mla_with_kvcache(*arguments, *pair, 0.07, True)
        assert_flash_results(results, batch, causal=True, scale=0.07)


def load(arguments, batch):
    for name, value in flash_arguments(batch).items():
        if isinstance(value, torch.Tensor):
            arguments[name].copy_(value)


@torch.inference_mode()
def test_metadata_may_be_kept_while_the_table_changes_in_place(device):
    shared, unshared = (
        make_latent_batch(64, pages=24),
        make_latent_batch(0, (65, 84, 134), pages=24),
    )
    arguments = flash_arguments(shared, device)
    for batch in (shared, unshared):
        load(arguments, batch)
        assert_flash_results(flash_mla_with_kvcache(**arguments), batch)


def test_a_graph_of_flash_mla_follows_the_table_and_the_lengths(cuda):
    first = make_latent_batch(64, pages=24, tokens=6)
    second = make_latent_batch(0, (134, 0, 9), pages=24, tokens=6)
    arguments = flash_arguments(first, cuda)
    without_waiting(lambda: flash_mla_with_kvcache(**arguments))
    replay = capture(lambda: flash_mla_with_kvcache(**arguments))
    for batch in (first, second):
        load(arguments, batch)
        assert_flash_results(replay(), batch)


def test_flash_mla_compiles(device):
    batch = make_latent_batch(64, tokens=6)
    function = torch.compile(flash_mla_with_kvcache, backend="aot_eager", fullgraph=True)
    assert_flash_results(function(**flash_arguments(batch, device)), batch)


def test_flash_mla_hides_no_nan_and_takes_an_empty_batch():
    arguments = flash_arguments(make_latent_batch(16))
    arguments["q"][1] = math.nan
    assert flash_mla_with_kvcache(**arguments)[1].isnan().all(1)[:, 0].tolist() == [
        False,
        True,
        False,
    ]
    none = {name: arguments[name][:0] for name in ("q", "block_table", "cache_seqlens")}
    out, lse = flash_mla_with_kvcache(**arguments | none)
    assert (out.shape, lse.shape) == ((0, 1, 16, 512), (0, 16, 1))


SPARSE = "indices attn_sink extra_k_cache extra_indices_in_kvcache topk_length extra_topk_length"
REFUSED = [
    *((name, torch.zeros(1), NotImplementedError) for name in SPARSE.split()),
    ("is_fp8_kvcache", True, NotImplementedError),
    ("tile_scheduler_metadata", None, TypeError),
    ("num_splits", 0.1, TypeError),
    ("block_table", None, TypeError),
    ("cache_seqlens", None, ValueError),
    ("cache_seqlens", [1, 1, 1], TypeError),
    ("cache_seqlens", torch.ones(2, dtype=torch.int32), ValueError),
    ("q", torch.zeros(3, 16, 576), ValueError),
    ("head_dim_v", 640, ValueError),
    ("head_dim_v", -64, ValueError),
]


@pytest.mark.parametrize(("name", "value", "error"), REFUSED, ids=[row[0] for row in REFUSED])
def test_flash_mla_refuses_by_name(name, value, error):
    with pytest.raises(error, match=f"^{name} "):
        flash_mla_with_kvcache(**flash_arguments(make_latent_batch(16)) | {name: value})


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_vllms_operator_rounds_only_its_output(dtype):
    batch = make_latent_batch(dtype=dtype)
    q, k_cache, _, table, lengths = to_torch(batch)
    expected = torch.tensor(reference(batch, scale=0.05)[0]).to(q.dtype)
    for isa in tl.info().isas:
        tl.set_isa(isa)
        out = q.new_full(expected.shape, math.nan)
        assert vllm_cpu.mla_decode_kvcache(out, q, k_cache[:, :, 0], 0.05, table, lengths) is None
        torch.testing.assert_close(out, expected)


def test_vllms_operator_on_any_device(device):
    batch = make_latent_batch(64, dtype=ml_dtypes.bfloat16, dims=(320, 256))
    q, k_cache, _, *tables = to_torch(batch, device)
    out = q.new_empty(3, 16, 256)
    vllm_cpu.mla_decode_kvcache_cpu(out, q, k_cache[:, :, 0], 0.05, *tables)
    assert_near_reference(to_numpy(out), batch, scale=0.05)
    with pytest.raises(ValueError, match=r"^kv_cache has shape"):
        vllm_cpu.mla_decode_kvcache(out, q, k_cache, 0.05, *tables)
