"""Prefill through `tl.attention`: dense sequences of one length, and their fp64 answer."""

import math
from functools import cached_property, partial

import numpy as np

import trunkline as tl
from trunkline._arrays import numpy_dtype
from trunkline.bench.arrays import Array, Arrays
from trunkline.bench.case import DTYPES, FLOAT8, noise, worst_error
from trunkline.bench.devices import Device
from trunkline.bench.race import CannotRun, Contestant
from trunkline.bench.workloads import Workload

CHECKED_POSITIONS = 24  # all of them would cost several times the timed call


class Prefill:
    def __init__(self, workload: Workload, dtype: str, arrays: Arrays) -> None:
        heads, features = workload.heads, workload.features
        self.heads, self.features, self.arrays = heads, features, arrays
        self.batch, self.tokens = len(workload.requests), workload.requests[0][0].tokens
        self.dtype = FLOAT8 if features.fp8 else dtype
        self.out_dtype = "bfloat16" if features.fp8 else dtype
        self.out_shape = (self.batch, self.tokens, heads.q_heads, heads.v_dim)
        all_tokens, size = self.batch * self.tokens, numpy_dtype(self.dtype).itemsize
        self.distinct_kv_bytes = all_tokens * heads.values_per_token * size
        row_bytes = heads.qk_dim * size + heads.v_dim * DTYPES[self.out_dtype].itemsize
        self.least_bytes = self.distinct_kv_bytes + all_tokens * heads.q_heads * row_bytes

    @cached_property
    def layer(self) -> tuple[Array, Array, Array]:
        heads, element = self.heads, numpy_dtype(self.dtype)

        def array(count: int, dim: int, seed: int) -> Array:
            return noise(self.arrays, (self.batch, self.tokens, count, dim), element, seed)

        k = array(heads.kv_heads, heads.qk_dim, seed=2)
        v = k[..., : heads.v_dim] if heads.latent else array(heads.kv_heads, heads.v_dim, seed=3)
        return array(heads.q_heads, heads.qk_dim, seed=1), k, v

    @property
    def flops(self) -> int:
        first, end = self._visible(np.arange(self.tokens))
        pairs = self.batch * int((end - first).sum())
        return 2 * self.heads.q_heads * (self.heads.qk_dim + self.heads.v_dim) * pairs

    def _visible(self, positions: Array) -> tuple[Array, Array]:
        """The first key that each query sees, and the one after its last."""
        end = positions + 1 if self.features.causal else np.full_like(positions, self.tokens)
        return np.maximum(positions + 1 - (self.features.window or self.tokens), 0), end

    @cached_property
    def _checked(self) -> list[int]:
        return sorted({*np.linspace(0, self.tokens - 1, CHECKED_POSITIONS).astype(int).tolist()})

    @cached_property
    def reference(self) -> Array:
        """[batch, checked positions, q_heads, v_dim]. Scores are of unit size: no shift in exp."""
        arrays, heads, (q, k, v) = self.arrays, self.heads, self.layer
        first, end = self._visible(np.array(self._checked)[:, None, None])
        keys = np.arange(self.tokens)
        visible = arrays.adopt(((keys >= first) & (keys < end)).astype(np.float64))
        group = heads.q_heads // heads.kv_heads
        out = arrays.empty((self.batch, len(first), *self.out_shape[2:]), np.dtype(np.float64))
        for sequence, head in np.ndindex(self.batch, heads.kv_heads):
            rows = np.s_[head * group : (head + 1) * group]
            queries = arrays.fp64(q[sequence, :, rows])[self._checked] / math.sqrt(heads.qk_dim)
            weights = arrays.exp(queries @ arrays.fp64(k[sequence, :, head]).T) * visible
            weighted = weights @ arrays.fp64(v[sequence, :, head])
            out[sequence, :, rows] = weighted / weights.sum(-1)[..., None]
        return out

    def error(self, out: Array) -> float:
        """That of the worst checked token; infinite if any token has a NaN."""
        if (out != out).any():
            return math.inf
        return worst_error(self.arrays.fp64(out[:, self._checked]), self.reference)


def enter_prefill(case: Prefill, device: Device, batch_invariant: bool) -> Contestant:
    attend = partial(
        tl.attention,
        *case.layer,
        causal=case.features.causal,
        window=case.features.bounds,
        batch_invariant=batch_invariant,
        out=case.arrays.full(case.out_shape, np.nan, DTYPES[case.out_dtype]),
    )
    try:
        kernel = tl.plan(*case.layer, None, None).stats.kernel
    except (ValueError, TypeError) as error:
        raise CannotRun(str(error)) from None
    return Contestant(device.sweep_long(attend), device.fetch, case.dtype, kernel)
