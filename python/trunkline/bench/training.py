"""A prefill's backward pass, alone or with its forward pass, and the gradients in fp64."""

import math
from functools import cached_property, partial

import numpy as np

import trunkline as tl
from trunkline.bench.arrays import Array, Arrays
from trunkline.bench.devices import Device
from trunkline.bench.prefill import Prefill
from trunkline.bench.race import DETERMINISTIC, OURS, Contestant, refusals
from trunkline.bench.values import DTYPES, noise
from trunkline.bench.workloads import Workload

BLOCK_TOKENS = 256  # of the reference's scores, and of the check: one token's gradient may be 0


class Training(Prefill):
    """What a call returns is (d_q, d_k, d_v)."""

    def __init__(self, workload: Workload, dtype: str, arrays: Arrays) -> None:
        super().__init__(workload, dtype, arrays)
        # Beside each array lies its gradient.
        self.least_bytes *= 3 if self.features.forward else 2

    @cached_property
    def d_out(self) -> Array:
        return noise(self.arrays, self.out_shape, DTYPES[self.dtype], seed=4)

    @property
    def flops(self) -> int:
        """The backward pass needs the scores again, and four more products."""
        qk_dim, v_dim, forward = self.heads.qk_dim, self.heads.v_dim, super().flops
        backward = forward // (qk_dim + v_dim) * (3 * qk_dim + 2 * v_dim)
        return backward + (forward if self.features.forward else 0)

    @cached_property
    def reference(self) -> dict[tuple[int, int], list[Array]]:
        """By sequence and KV head, for the first and the last of them."""
        places = {(0, 0), (self.batch - 1, self.heads.kv_heads - 1)}
        return {place: self._gradients_at(place) for place in places}

    def _under(self, place: tuple[int, int], array: Array) -> Array:
        """The heads that belong to one KV head, as fp64 [heads, tokens, dim]."""
        (sequence, head), count = place, array.shape[2] // self.heads.kv_heads
        heads = array[sequence, :, head * count : (head + 1) * count]
        return self.arrays.fp64(heads).swapaxes(0, 1)

    def _gradients_at(self, place: tuple[int, int]) -> list[Array]:
        scoring, scale, head = self.scoring, self.heads.qk_dim**-0.5, place[1]
        q, k, v, d_out = (self._under(place, array) for array in (*self.layer, self.d_out))
        d_q, d_k, d_v = 0 * q, 0 * k, 0 * v
        positions, window = np.arange(self.tokens), self.features.window or self.tokens
        for start in range(0, self.tokens, BLOCK_TOKENS):
            rows = slice(start, start + BLOCK_TOKENS)
            keys = slice(max(start - window, 0), rows.stop if self.features.causal else None)
            scores = q[:, rows] @ k[0, keys].T * scale
            behind = positions[rows, None] - positions[keys]
            weights = scoring.weights(scores.swapaxes(0, 1), behind, head)
            total = weights.sum(-1)[..., None] + scoring.sink_weights(head)
            weights = (weights / total).swapaxes(0, 1)
            d_weights = d_out[:, rows] @ v[0, keys].T
            d_scores = weights * (d_weights - (weights * d_weights).sum(-1)[..., None]) * scale
            if cap := self.features.softcap:
                d_scores *= 1 - (scoring.capped(scores) / cap) ** 2
            d_q[:, rows] = d_scores @ k[0, keys]
            d_k[0, keys] += (d_scores.swapaxes(1, 2) @ q[:, rows]).sum(0)
            d_v[0, keys] += (weights.swapaxes(1, 2) @ d_out[:, rows]).sum(0)
        return [d_q, d_k, d_v]

    def error(self, out: Array) -> float:
        """That of the worst checked block; infinite if any token has a NaN."""
        if any((gradient != gradient).any() for gradient in out):
            return math.inf
        return max(
            _worst_block(self._under(place, gradient), wanted)
            for place, expected in self.reference.items()
            for gradient, wanted in zip(out, expected, strict=True)
        )


def _worst_block(gradient: Array, expected: Array) -> float:
    """Relative to its own size. Where each query sees one key, d_q and d_k have none."""
    wrong, size = (np.array((x**2).sum((0, 2)).tolist()) for x in (gradient - expected, expected))
    starts = np.arange(0, len(size), BLOCK_TOKENS)
    wrong, size = np.add.reduceat(wrong, starts), np.add.reduceat(size, starts)
    return math.sqrt((wrong / np.where(size > 0, size, 1)).max())


def enter_training(case: Training, device: Device, batch_invariant: bool) -> dict[str, Contestant]:
    """On a GPU also with `deterministic`, which the CPU always is."""
    layer, options = case.layer, case.options
    forward = partial(tl.attention, *layer, **options, batch_invariant=batch_invariant)

    def step(deterministic: bool) -> tuple[Array, ...]:
        out, lse = forward(return_lse=True) if case.features.forward else state
        return tl.attention_backward(
            *layer, out, lse, case.d_out, deterministic=deterministic, **options
        )[:3]

    with refusals():
        state = forward(return_lse=True)
        step(False)

    def enter(deterministic: bool) -> Contestant:
        sweep = device.sweep_long(partial(step, deterministic))
        return Contestant(sweep, lambda out: [*map(device.fetch, out)], case.dtype, case.kernel)

    return {OURS: enter(False)} | ({} if device.name == "cpu" else {DETERMINISTIC: enter(True)})
