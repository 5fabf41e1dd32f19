"""Prefill through `tl.attention`: dense sequences of one length, and their fp64 answer."""

import math
from functools import cached_property, partial
from typing import Any

import numpy as np

import trunkline as tl
from trunkline._arrays import FLOAT8, numpy_dtype
from trunkline.bench.arrays import Array, Arrays
from trunkline.bench.devices import Device
from trunkline.bench.race import OURS, Contestant, refusals
from trunkline.bench.scoring import Scoring
from trunkline.bench.values import DTYPES, noise, worst_error
from trunkline.bench.workloads import Workload

CHECKED_POSITIONS = 24  # all of them would cost several times the timed call


class Prefill:
    def __init__(self, workload: Workload, dtype: str, arrays: Arrays) -> None:
        heads, features = workload.heads, workload.features
        self.heads, self.features, self.arrays = heads, features, arrays
        self.scoring = Scoring(heads, features, arrays)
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
        keys = self.features.keys_seen(np.arange(self.tokens), np.array(self.tokens))
        return self.batch * keys * self.heads.flops_per_key

    @cached_property
    def kernel(self) -> str:
        with refusals():
            return tl.plan(*self.layer, None, None).stats.kernel

    @property
    def options(self) -> dict[str, Any]:
        """For `tl.attention` and its backward pass."""
        mask = {"causal": self.features.causal, "window": self.features.bounds}
        return mask | self.scoring.options

    @cached_property
    def _checked(self) -> list[int]:
        return sorted({*np.linspace(0, self.tokens - 1, CHECKED_POSITIONS).astype(int).tolist()})

    @cached_property
    def reference(self) -> Array:
        """[batch, checked positions, q_heads, v_dim]."""
        arrays, heads, (q, k, v) = self.arrays, self.heads, self.layer
        behind = np.array(self._checked)[:, None] - np.arange(self.tokens)
        group = heads.q_heads // heads.kv_heads
        out = arrays.empty((self.batch, len(behind), *self.out_shape[2:]), np.dtype(np.float64))
        for head in range(heads.kv_heads):
            rows = np.s_[:, :, head * group : (head + 1) * group]
            queries = arrays.fp64(q[rows][:, self._checked]) / math.sqrt(heads.qk_dim)
            keys, values = (arrays.fp64(x[:, None, :, head]) for x in (k, v))
            weights = self.scoring.weights(queries @ keys.swapaxes(2, 3), behind, head)
            total = weights.sum(-1)[..., None] + self.scoring.sink_weights(head)
            out[rows] = weights @ values / total
        return out

    def error(self, out: Array) -> float:
        """That of the worst checked token; infinite if any token has a NaN."""
        if (out != out).any():
            return math.inf
        return worst_error(self.arrays.fp64(out[:, self._checked]), self.reference)


def enter_prefill(case: Prefill, device: Device, batch_invariant: bool) -> dict[str, Contestant]:
    attend = partial(
        tl.attention,
        *case.layer,
        **case.options,
        batch_invariant=batch_invariant,
        out=case.arrays.full(case.out_shape, np.nan, DTYPES[case.out_dtype]),
    )
    return {OURS: Contestant(device.sweep_long(attend), device.fetch, case.dtype, case.kernel)}
