"""How a workload's scores become weights: as options for trunkline, and as the formula in fp64."""

from typing import Any

import numpy as np

from trunkline.bench.arrays import Array, Arrays, HostArray
from trunkline.bench.workloads import Features, Heads


class Scoring:
    """`kv_head` indexes an array of [kv_heads], and so selects the groups of query heads."""

    def __init__(self, heads: Heads, features: Features, arrays: Arrays) -> None:
        self._features, self._arrays, self._kv_heads = features, arrays, heads.kv_heads
        self.options: dict[str, Any] = {"softcap": features.softcap} if features.softcap else {}
        steps = np.arange(1, heads.q_heads + 1, dtype=np.float32) / heads.q_heads
        if features.alibi:
            self.options["alibi_slopes"] = arrays.adopt(2 ** (-8 * steps))
        if features.sinks:
            self.options["sink_logits"] = arrays.adopt(4 * steps)

    def capped(self, scores: Array) -> Array:
        cap = self._features.softcap
        return cap * self._arrays.tanh(scores / cap) if cap else scores

    def weights(self, scores: Array, behind: HostArray, kv_head: Any) -> Array:
        """Of scores [..., queries, group, keys], whose keys lie `behind` [queries, keys] tokens.

        They are not normalized. Scores are of unit size, so exp needs no shift.
        """
        arrays, features, behind = self._arrays, self._features, behind[:, None]
        scores = self.capped(scores)
        if features.alibi:
            scores = scores - self._by_group("alibi_slopes", kv_head) * arrays.adopt(abs(behind))
        weights = arrays.exp(scores)
        hidden = (behind < 0) & features.causal | (behind >= (features.window or np.inf))
        return weights * arrays.adopt(~hidden) if hidden.any() else weights

    def sink_weights(self, kv_head: Any) -> Array:
        """What joins the sums [..., queries, group, 1] of the weights."""
        if not self._features.sinks:
            return 0
        return self._arrays.exp(self._by_group("sink_logits", kv_head))

    def _by_group(self, option: str, kv_head: Any) -> Array:
        return self._arrays.fp64(self.options[option]).reshape(self._kv_heads, 1, -1, 1)[kv_head]
