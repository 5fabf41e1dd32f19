"""A forest filled with random values, and the fp64 answer that every output is held to."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from trunkline._arrays import FLOAT8 as FLOAT8
from trunkline._arrays import numpy_dtype
from trunkline.bench.arrays import NUMPY, Array, Arrays
from trunkline.bench.forest import Forest, Node
from trunkline.bench.workloads import PLAIN_DECODE, Features, Heads

DTYPES = {name: numpy_dtype(name) for name in ("bfloat16", "float16", "float32")}
# A few times what rounding costs, and less than losing one page in a thousand would. FP8 tensor
# cores take weights of four bits, whose rounding alone costs up to 3.6%.
TOLERANCES = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 5e-5, FLOAT8: 6e-2}
REFERENCE_CHUNK_TOKENS = 256


def worst_error(out: Array, reference: Array) -> float:
    """The relative L2 error of the worst token of [..., heads, dim]; infinite if any is NaN."""
    wrong = ((out - reference) ** 2).sum((-2, -1))
    worst = math.sqrt((wrong / (reference**2).sum((-2, -1))).max())
    return math.inf if math.isnan(worst) else worst


def reference_row_bytes(heads: Heads) -> int:
    """What the fp64 check holds at its peak, for each query head of each request."""
    return 8 * (2 * heads.qk_dim + 3 * heads.v_dim + 3 * REFERENCE_CHUNK_TOKENS)


def noise(arrays: Arrays, shape: tuple[int, ...], dtype: np.dtype[Any], seed: int) -> Array:
    """Normal values that repeat, which is far quicker. A prime period keeps tokens distinct."""
    array, count = arrays.empty(shape, dtype), math.prod(shape)
    flat = array.reshape(-1)
    period = min(count, 1_000_003)
    normal = np.random.default_rng(seed).standard_normal(period, np.float32)
    values = arrays.adopt(normal.astype(dtype))
    for start in range(0, count, period):
        flat[start : start + period] = values[: count - start]
    return array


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
        self.features = features
        self.paging = forest.shuffled_paging()
        self.batch = arrays.adopt(self.paging.block_table), arrays.adopt(self.paging.seq_lens)
        element, stored = DTYPES[dtype], numpy_dtype(FLOAT8 if features.fp8 else dtype)
        cache = (forest.pages, forest.page_tokens, heads.kv_heads)
        self.q = noise(arrays, (forest.requests, heads.q_heads, heads.qk_dim), element, seed=1)
        self.k = noise(arrays, (*cache, heads.qk_dim), stored, seed=2)
        if heads.latent:
            self.v = self.k[..., : heads.v_dim]
        else:
            self.v = noise(arrays, (*cache, heads.v_dim), stored, seed=3)
        self.out_shape = (forest.requests, heads.q_heads, heads.v_dim)
        self.token_bytes = heads.values_per_token * stored.itemsize
        distinct_tokens, total_tokens = forest.visible_tokens(features.window)
        self.distinct_kv_bytes = distinct_tokens * self.token_bytes
        self.least_bytes = (
            self.distinct_kv_bytes + self.q.nbytes + math.prod(self.out_shape) * element.itemsize
        )
        self.flops = 2 * heads.q_heads * (heads.qk_dim + heads.v_dim) * total_tokens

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
        """softmax(q k^T / sqrt(dim)) v. Scores are of unit size, so exp needs no shift."""
        arrays, heads, chunk = self.arrays, self.heads, REFERENCE_CHUNK_TOKENS
        group = heads.q_heads // heads.kv_heads
        q = arrays.fp64(self.q).reshape(-1, heads.kv_heads, group, heads.qk_dim)
        q = q.swapaxes(0, 1).reshape(heads.kv_heads, -1, heads.qk_dim) / math.sqrt(heads.qk_dim)
        weighted = arrays.full((*q.shape[:2], heads.v_dim), 0, np.dtype(np.float64))
        total = arrays.full(q.shape[:2], 0, np.dtype(np.float64))
        for node, unseen in self.forest.unseen(self.features.window).items():
            rows = np.s_[:, node.first * group : node.end * group]
            for start in range(int(unseen.min()), node.tokens, chunk):
                k, v = (
                    arrays.fp64(self.gather(cache, node, start, chunk)).swapaxes(0, 1)
                    for cache in (self.k, self.v)
                )
                weights = arrays.exp(q[rows] @ k.swapaxes(1, 2))
                if start < unseen.max():
                    places = start + np.arange(weights.shape[-1])
                    weights *= arrays.adopt(places >= unseen.repeat(group)[:, None])
                weighted[rows] += weights @ v
                total[rows] += weights.sum(-1)
        out = (weighted / total[..., None]).reshape(heads.kv_heads, -1, group, heads.v_dim)
        return out.swapaxes(0, 1).reshape(self.out_shape)

    def error(self, out: Array) -> float:
        return worst_error(self.arrays.fp64(out), self.reference)
