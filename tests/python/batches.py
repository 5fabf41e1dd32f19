"""Test batches and their fp64 result. NumPy only, so that fresh processes can do without torch."""

from typing import NamedTuple

import ml_dtypes
import numpy as np


class Batch(NamedTuple):
    """The positional arguments of paged_attention."""

    q: np.ndarray
    k_cache: np.ndarray
    v_cache: np.ndarray
    block_table: np.ndarray
    seq_lens: np.ndarray

    @property
    def layer(self):
        return self[:3]

    @property
    def tables(self):
        return self[3:]

    def with_latent(self, v_dim):
        return self._replace(v_cache=self.k_cache[..., :v_dim])


def make_batch(
    trunk=512,
    suffixes=(1, 20, 70),
    *,
    dtype=np.float16,
    tokens=None,
    heads=(8, 2),
    dim=64,
    pages=None,
    seed=0,
):
    """Requests on one trunk of whole pages of 16. Unused slots hold NaN, and unused entries -1."""
    rng = np.random.default_rng(seed)
    lengths = np.array([trunk + suffix for suffix in suffixes], np.int32)
    shared, widths = trunk // 16, -(-lengths // 16)
    pages = pages or shared + (widths - shared).sum() + 1
    free = iter(rng.permutation(pages))
    trunk_pages = [next(free) for _ in range(shared)]

    table = np.full((len(lengths), widths.max(initial=0)), -1, np.int32)
    caches = rng.standard_normal((2, pages, 16, heads[1], dim), np.float32)
    used = np.zeros((pages, 16), bool)
    for row, length, width in zip(table, lengths, widths, strict=True):
        row[:width] = trunk_pages + [next(free) for _ in range(width - shared)]
        used[row[np.arange(length) // 16], np.arange(length) % 16] = True
    caches[:, ~used] = np.nan

    q = rng.standard_normal((tokens or len(lengths), heads[0], dim), np.float32)
    return Batch(q.astype(dtype), *caches.astype(dtype), table, lengths)


def make_latent_batch(*arguments, heads=(16, 1), dims=(576, 512), **options):
    batch = make_batch(*arguments, heads=heads, dim=dims[0], **options)
    return batch.with_latent(dims[1])


def to_csr(batch):
    """The table as a vector of its used entries, and where each request's start in it."""
    used = batch.block_table >= 0
    return batch.block_table[used], np.append(0, used.sum(1).cumsum()).astype(np.int32)


def problems(batch, cu_seqlens_q=None, causal=True, window=(-1, -1)):
    """For each query token: q [heads, 1, dim], and the K and V [heads, keys, dim] that it sees."""
    q, k_cache, v_cache, table, lengths = batch
    offsets = range(len(lengths) + 1) if cu_seqlens_q is None else cu_seqlens_q
    left, right = (bound if bound >= 0 else np.inf for bound in window)
    page_size, group = k_cache.shape[1], q.shape[1] // k_cache.shape[2]
    for request, length in enumerate(lengths):
        for token in range(offsets[request], offsets[request + 1]):
            keys = np.arange(length)
            ahead = keys - (length - (offsets[request + 1] - token))
            keys = keys[(ahead >= -left) & (ahead <= (0 if causal else right))]
            slots = table[request, keys // page_size], keys % page_size
            k, v = (cache[slots].repeat(group, 1).swapaxes(0, 1) for cache in (k_cache, v_cache))
            yield q[token, :, None], k, v


def reference(batch, scale=None, **mask):
    """The output and the LSE in fp64."""
    outs, lses = [], []
    for arrays in problems(batch, **mask):
        q, k, v = (array.astype(np.float64) for array in arrays)
        scores = q @ k.swapaxes(1, 2) * (scale or q.shape[-1] ** -0.5)
        lse = np.logaddexp.reduce(scores, axis=-1, keepdims=True)
        outs.append((np.exp(scores - lse) @ v)[:, 0])
        lses.append(lse[:, 0, 0])
    return np.array(outs), np.array(lses)


def assert_near_reference(out, batch, **options):
    assert_near(out, reference(batch, **options)[0], batch.q.dtype)


def assert_near(out, expected, dtype):
    """For tests of plumbing, whose mistakes are gross. The accuracy rule is in test_accuracy.py."""
    epsilon = max(float(ml_dtypes.finfo(dtype).eps), 1e-5)
    tolerance = 2 * epsilon * np.abs(expected).max()
    np.testing.assert_allclose(out.astype(np.float64), expected, rtol=0, atol=tolerance)
