"""A forest filled with random values, and the fp64 answer that every output is held to."""

import math
from functools import cache, cached_property
from typing import Any

import numpy as np

from trunkline._arrays import FLOAT8 as FLOAT8
from trunkline._arrays import numpy_dtype
from trunkline.bench.arrays import NUMPY, Array, Arrays, HostArray
from trunkline.bench.forest import Forest, Node
from trunkline.bench.scoring import Scoring
from trunkline.bench.workloads import PLAIN_DECODE, Features, Heads

DTYPES = {name: numpy_dtype(name) for name in ("bfloat16", "float16", "float32")}
# A few times what rounding costs, and less than losing one page in a thousand would. FP8 tensor
# cores take weights of four bits, whose rounding alone costs up to 3.6%.
TOLERANCES = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 5e-5, FLOAT8: 6e-2}
REFERENCE_CHUNK_TOKENS = 256
NOISE_PERIOD = 1_000_003
ALL = slice(None)


def worst_error(out: Array, reference: Array) -> float:
    """The relative L2 error of the worst token of [..., heads, dim]; infinite if any is NaN."""
    wrong = ((out - reference) ** 2).sum((-2, -1))
    worst = math.sqrt((wrong / (reference**2).sum((-2, -1))).max())
    return math.inf if math.isnan(worst) else worst


def reference_row_bytes(heads: Heads) -> int:
    """What the fp64 check holds at its peak, for each head of each query."""
    return 8 * (2 * heads.qk_dim + 3 * heads.v_dim + 3 * REFERENCE_CHUNK_TOKENS)


def noise(arrays: Arrays, shape: tuple[int, ...], dtype: np.dtype[Any], seed: int) -> Array:
    """Normal values that repeat, which is far quicker. A prime period keeps tokens distinct."""
    array, count = arrays.empty(shape, dtype), math.prod(shape)
    flat, values = array.reshape(-1), arrays.adopt(_normal(dtype, seed)[:count])
    for start in range(0, count, NOISE_PERIOD):
        flat[start : start + NOISE_PERIOD] = values[: count - start]
    return array


@cache
def _normal(dtype: np.dtype[Any], seed: int) -> HostArray:
    return np.random.default_rng(seed).standard_normal(NOISE_PERIOD, np.float32).astype(dtype)


def flops(heads: Heads, features: Features, positions: HostArray, lengths: HostArray) -> int:
    """Of queries at `positions` in sequences of `lengths`."""
    end = positions + 1 if features.causal else lengths + 0 * positions
    first = np.maximum(positions + 1 - features.window, 0) if features.window else 0
    return 2 * heads.q_heads * (heads.qk_dim + heads.v_dim) * int((end - first).sum())


class Case:
    def __init__(
        self,
        forest: Forest,
        heads: Heads,
        dtype: str,
        arrays: Arrays = NUMPY,
        features: Features = PLAIN_DECODE,
    ) -> None:
        self.forest, self.heads, self.dtype, self.arrays = forest, heads, dtype, arrays
        self.features, self.scoring = features, Scoring(heads, features, arrays)
        self.paging = forest.shuffled_paging()
        self.batch = arrays.adopt(self.paging.block_table), arrays.adopt(self.paging.seq_lens)
        tokens = forest.requests * features.queries
        starts = np.arange(0, tokens + 1, features.queries, dtype=np.int32)
        self.cu_seqlens_q = arrays.adopt(starts) if features.queries > 1 else None
        element, stored = DTYPES[dtype], numpy_dtype(FLOAT8 if features.fp8 else dtype)
        cache = (forest.pages, forest.page_tokens, heads.kv_heads)
        self.q = noise(arrays, (tokens, heads.q_heads, heads.qk_dim), element, seed=1)
        self.k = noise(arrays, (*cache, heads.qk_dim), stored, seed=2)
        if heads.latent:
            self.v = self.k[..., : heads.v_dim]
        else:
            self.v = noise(arrays, (*cache, heads.v_dim), stored, seed=3)
        self.out_shape = (tokens, heads.q_heads, heads.v_dim)
        self.token_bytes = heads.values_per_token * stored.itemsize
        self.distinct_kv_bytes = forest.seen_tokens(features.reach) * self.token_bytes
        self.least_bytes = (
            self.distinct_kv_bytes + self.q.nbytes + math.prod(self.out_shape) * element.itemsize
        )
        lengths = self.paging.seq_lens[:, None]
        self.flops = flops(heads, features, lengths + np.arange(-features.queries, 0), lengths)

    def gather(self, cache: Array, node: Node, start: int = 0, limit: int = 2**62) -> Array:
        """Up to `limit` of a node's tokens, from `start`, as [tokens, kv_heads, dim]."""
        slots = self._slots[node][start : start + limit]
        return cache.reshape(-1, *cache.shape[2:])[slots]

    @cached_property
    def _slots(self) -> dict[Node, Array]:
        size = self.forest.page_tokens
        slots = {}
        for node, pages in self.paging.pages_of.items():
            of_whole_pages = pages[:, None].astype(np.int64) * size + np.arange(size)
            slots[node] = self.arrays.adopt(of_whole_pages.reshape(-1)[: node.tokens])
        return slots

    @cached_property
    def reference(self) -> Array:
        """softmax(q k^T / sqrt(dim)) v, with each node read once for all its requests."""
        arrays, heads, queries = self.arrays, self.heads, self.features.queries
        q = arrays.fp64(self.q).reshape(len(self.q), heads.kv_heads, -1, heads.qk_dim)
        q = q.swapaxes(0, 1) / math.sqrt(heads.qk_dim)
        weighted = arrays.full((*q.shape[:3], heads.v_dim), 0, np.dtype(np.float64))
        total = 0 * weighted[..., :1] + self.scoring.sink_weights(ALL)
        first_seen = self.forest.first_seen(self.features.reach)
        for node, ahead in self.forest.ahead().items():
            rows = np.s_[:, node.first * queries : node.end * queries]
            positions = (ahead[:, None] + np.arange(-queries, 0)).reshape(-1, 1)  # in the node
            folded = q[rows].reshape(heads.kv_heads, -1, heads.qk_dim)
            for start in range(first_seen[node], node.tokens, REFERENCE_CHUNK_TOKENS):
                k, v = (
                    arrays.fp64(self.gather(pages, node, start, REFERENCE_CHUNK_TOKENS))
                    for pages in (self.k, self.v)
                )
                scores = folded @ k.swapaxes(0, 1).swapaxes(1, 2)
                behind = positions - start - np.arange(len(k))
                weights = self.scoring.weights(scores.reshape(*q[rows].shape[:3], -1), behind, ALL)
                products = weights.reshape(scores.shape) @ v.swapaxes(0, 1)
                weighted[rows] += products.reshape(weighted[rows].shape)
                total[rows] += weights.sum(-1)[..., None]
        return (weighted / total).swapaxes(0, 1).reshape(self.out_shape)

    def error(self, out: Array) -> float:
        return worst_error(self.arrays.fp64(out), self.reference)
