"""Arrays of each kind are used where they lie, and results are of the caller's kind."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

import trunkline as tl
from batches import Batch, assert_near_reference, make_batch
from tensors import to_numpy, to_torch

DTYPES = [ml_dtypes.bfloat16, np.float16, np.float32]


class Foreign:
    """An array of an unknown library, which offers only DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


@pytest.mark.parametrize("dtype", DTYPES)
def test_numpy_and_torch_give_the_same_bits(dtype):
    batch = make_batch(dtype=dtype)
    out, lse = tl.paged_attention(*batch, return_lse=True)
    assert (type(out), out.dtype, type(lse)) == (np.ndarray, dtype, np.ndarray)
    assert_near_reference(out, batch)
    assert to_numpy(tl.paged_attention(*to_torch(batch))).tobytes() == out.tobytes()


def test_fp32_queries_over_a_bf16_cache_give_fp32():
    batch = make_batch(dtype=ml_dtypes.bfloat16)
    batch = batch._replace(q=batch.q.astype(np.float32))
    out = tl.paged_attention(*batch)
    assert out.dtype == np.float32
    assert_near_reference(out, batch)


def test_any_dlpack_array_serves(device):
    batch = make_batch()
    foreign = [Foreign(tensor) for tensor in to_torch(batch, device)]
    assert_near_reference(to_numpy(torch.from_dlpack(tl.paged_attention(*foreign))), batch)

    out = torch.empty(3, 8, 64, device=device)
    tl.paged_attention(*foreign, out=Foreign(out))
    assert_near_reference(to_numpy(out), batch)


@pytest.mark.parametrize("convert", [np.int64, np.ndarray.tolist])
def test_tables_may_be_numpy_int64_or_lists_whatever_the_tensors_are(device, convert):
    batch = make_batch()
    tables = map(convert, batch.tables)
    out = tl.paged_attention(*to_torch(batch, device).layer, *tables)
    assert_near_reference(to_numpy(out), batch)


@pytest.mark.parametrize("dtype", DTYPES)
def test_read_only_arrays_are_read_and_never_written(dtype):
    batch = make_batch(dtype=dtype)
    for array in batch:
        array.flags.writeable = False
    out = tl.paged_attention(*batch)
    assert_near_reference(out, batch)

    out.flags.writeable = False
    with pytest.raises((TypeError, ValueError), match=r"\bout\b"):
        tl.paged_attention(*batch, out=out)
    new = np.zeros((1, 2, 64), dtype)
    with pytest.raises((TypeError, ValueError), match="k_cache"):
        tl.append(new, new, batch.k_cache, batch.v_cache, np.array([0]))


def test_torch_views_give_what_contiguous_copies_do(device):
    batch = to_torch(make_batch(), device)
    views = Batch(
        q=torch.cat([batch.q, batch.q[:, :4]], 1)[:, :8],
        k_cache=batch.k_cache.transpose(1, 2).contiguous().transpose(1, 2),
        v_cache=torch.stack([batch.k_cache, batch.v_cache], 1)[:, 1],
        block_table=batch.block_table.T.contiguous().T,
        seq_lens=batch.seq_lens.repeat_interleave(2)[::2],
    )
    padded = torch.zeros(3, 8, 80, dtype=torch.float16, device=device)
    tl.paged_attention(*views, out=padded[..., 1:65])
    assert torch.equal(padded, torch.nn.functional.pad(tl.paged_attention(*batch), (1, 15)))


def test_broadcast_arrays_serve_as_inputs(device):
    batch = to_torch(make_batch(), device)
    views = batch._replace(
        q=batch.q[:1].expand(3, -1, -1),
        block_table=batch.block_table[2].expand(3, -1),
        seq_lens=batch.seq_lens[2].expand(3),
    )
    copies = (view.contiguous() for view in views)
    assert torch.equal(tl.paged_attention(*views), tl.paged_attention(*copies))


@pytest.mark.parametrize("dtype", DTYPES)
def test_numpy_arrays_may_run_backwards(dtype):
    q, k_cache, v_cache, table, lengths = make_batch(dtype=dtype)
    last_page = len(k_cache) - 1
    batch = Batch(q[::-1], k_cache[::-1], v_cache[::-1], (last_page - table)[::-1], lengths[::-1])
    assert_near_reference(tl.paged_attention(*batch), batch)


def test_a_plan_keeps_none_of_its_arguments(device):
    batch = to_torch(make_batch(), device)
    plan = tl.plan(*batch)
    plan.run(*batch.layer)
    references = [weakref.ref(tensor) for tensor in batch]
    del batch
    gc.collect()
    assert not any(reference() is not None for reference in references)
    assert_near_reference(to_numpy(plan.run(*to_torch(make_batch(), device).layer)), make_batch())
