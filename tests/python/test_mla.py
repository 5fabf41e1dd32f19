"""Latent attention from Python, in both layouts."""

import ml_dtypes
import numpy as np
import pytest
import torch

import trunkline as tl
from batches import assert_near_reference, make_latent_batch
from tensors import to_numpy, to_torch


def apart(batch, copy=torch.clone):
    """The positional arrays and the keywords, with the rotary parts in arrays of their own."""
    v_dim = batch.v_cache.shape[-1]
    q, latent = (copy(array[..., :v_dim]) for array in batch[:2])
    q_rope, k_rope_cache = (copy(array[..., v_dim:]) for array in batch[:2])
    return (q, latent, latent), {"q_rope": q_rope, "k_rope_cache": k_rope_cache}


@pytest.mark.parametrize("dims", [(576, 512), (512, 512), (320, 256), (288, 256)], ids=str)
def test_a_view_of_k_is_read_once(device, dims):
    batch = make_latent_batch(64, dims=dims)
    tensors = to_torch(batch, device)
    plan = tl.plan(*tensors, share=False)
    assert plan.stats.kv_bytes_read == batch.seq_lens.sum() * dims[0] * 2
    assert_near_reference(to_numpy(plan.run(*tensors.layer)), batch)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_numpy_arrays_in_both_layouts(dtype):
    batch = make_latent_batch(64, dtype=dtype)
    latent = np.ascontiguousarray(batch.k_cache[:, :, 0])[:, :, None]  # a head stride of 0
    batch = batch._replace(k_cache=latent).with_latent(512)
    plan, (layer, rope) = tl.plan(*batch, share=False), apart(batch, np.copy)
    assert plan.stats.kv_bytes_read == batch.seq_lens.sum() * 576 * latent.itemsize
    assert_near_reference(plan.run(*batch.layer), batch)
    assert_near_reference(tl.paged_attention(*layer, *batch.tables, **rope), batch)


def test_the_rotary_part_may_lie_apart_in_every_call(device):
    batch, offsets = make_latent_batch(64, tokens=5), {"cu_seqlens_q": [0, 1, 3, 5]}
    tensors = to_torch(batch, device)
    layer, rope = apart(tensors)
    arguments, options = (*layer, *tensors.tables), rope | offsets
    size = tl.workspace_bytes(*arguments, **options)
    assert size == tl.workspace_bytes(*tensors, **offsets)
    plan = tl.plan(
        *arguments, **options, workspace=torch.empty(size, dtype=torch.uint8, device=device)
    )
    out = tl.paged_attention(*arguments, **options)
    assert_near_reference(to_numpy(out), batch, **offsets)
    assert plan.run(*layer, **rope, scale=192**-0.5, out=out) is out
    assert_near_reference(to_numpy(out), batch, scale=192**-0.5, **offsets)


def test_append_fills_a_latent_in_both_layouts(device):
    k, slots = torch.randn(2, 1, 576, device=device).half(), torch.tensor([17, 3], device=device)
    expected = k.new_zeros(2, 16, 1, 576)
    latent, parts = expected.clone(), [part.clone() for part in expected.split([512, 64], -1)]
    expected.view(32, 1, 576)[slots] = k
    tl.append(k, k[..., :512], latent, latent[..., :512], slots)
    tl.append(*k.split([512, 64], -1), *parts, slots)
    assert torch.equal(latent, expected)
    assert torch.equal(torch.cat(parts, -1), expected)


@pytest.mark.parametrize("missing", ["q_rope", "k_rope_cache"])
def test_half_of_the_rotary_pair_is_refused(missing):
    batch = to_torch(make_latent_batch(16))
    layer, rope = apart(batch)
    plan = tl.plan(*layer, *batch.tables, **rope)
    del rope[missing]
    for call in (tl.paged_attention, tl.plan, tl.workspace_bytes):
        with pytest.raises(ValueError, match=f"^{missing} is None"):
            call(*layer, *batch.tables, **rope)
    with pytest.raises(ValueError, match=f"^{missing} is None"):
        plan.run(*layer, **rope)


def test_a_copy_of_the_latent_is_refused():
    batch = to_torch(make_latent_batch(16))
    (q, latent, _), rope = apart(batch)
    with pytest.raises(ValueError, match="v_cache is not the same array"):
        tl.paged_attention(q, latent, latent.clone(), *batch.tables, **rope)
    with pytest.raises(ValueError, match="v_cache is not a view"):
        tl.plan(*batch).run(batch.q, batch.k_cache, latent)


@pytest.mark.filterwarnings("ignore:.*does not know how to trace")
@pytest.mark.skipif(torch.__version__ < "2.7", reason="PyTorch 2.6 raises an error of its own")
def test_no_gradient_of_the_rotary_part_is_dropped():
    batch = to_torch(make_latent_batch(16))
    layer, rope = apart(batch)

    def attend(*arguments):
        return tl.paged_attention(*arguments, **rope)

    rope["q_rope"].requires_grad_()
    for function in (attend, torch.compile(attend, backend="aot_eager")):
        with pytest.raises(ValueError, match="q_rope requires grad"):
            function(*layer, *batch.tables)
