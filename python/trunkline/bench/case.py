"""A forest filled with random values, and the fp64 answer that every output is held to."""

import math
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from trunkline.bench.forest import Forest, Node
from trunkline.bench.workloads import Heads

HostArray = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}
# A few times what rounding costs, and less than losing one page in a thousand would.
TOLERANCES = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 5e-5}
REFERENCE_CHUNK_TOKENS = 256


def reference_row_bytes(heads: Heads) -> int:
    """What the fp64 check holds at its peak, for each query head of each request."""
    return 8 * (2 * heads.qk_dim + 3 * heads.v_dim + 3 * REFERENCE_CHUNK_TOKENS)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
    """Starts on a cache line, as an engine's memory does and NumPy's does not."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


def _noise(shape: tuple[int, ...], dtype: np.dtype[Any], seed: int) -> HostArray:
    """Normal values that repeat, which is far quicker. A prime period keeps tokens distinct."""
    array = aligned_empty(shape, dtype)
    flat = array.reshape(-1)
    period = min(flat.size, 1_000_003)
    values = np.random.default_rng(seed).standard_normal(period, np.float32).astype(dtype)
    for start in range(0, flat.size, period):
        flat[start : start + period] = values[: flat.size - start]
    return array


class Case:
    def __init__(self, forest: Forest, heads: Heads, dtype: str) -> None:
        self.forest, self.heads, self.dtype = forest, heads, dtype
        self.paging = forest.shuffled_paging()
        element = DTYPES[dtype]
        cache = (forest.pages, forest.page_tokens, heads.kv_heads)
        self.q = _noise((forest.requests, heads.q_heads, heads.qk_dim), element, seed=1)
        self.k = _noise((*cache, heads.qk_dim), element, seed=2)
        if heads.latent:
            self.v = self.k[..., : heads.v_dim]
        else:
            self.v = _noise((*cache, heads.v_dim), element, seed=3)
        self.out_shape = (forest.requests, heads.q_heads, heads.v_dim)
        self.token_bytes = heads.values_per_token * element.itemsize
        self.distinct_kv_bytes = forest.distinct_tokens * self.token_bytes
        self.least_bytes = (
            self.distinct_kv_bytes + self.q.nbytes + math.prod(self.out_shape) * element.itemsize
        )
        self.flops = 2 * heads.q_heads * (heads.qk_dim + heads.v_dim) * forest.total_tokens

    def gather(self, cache: HostArray, node: Node, start: int = 0, limit: int = 2**62) -> HostArray:
        """Up to `limit` of a node's tokens, from `start`, as [tokens, kv_heads, dim]."""
        tokens = np.arange(start, min(start + limit, node.tokens))
        page, offset = np.divmod(tokens, self.forest.page_tokens)
        gathered: HostArray = cache[self.paging.pages_of[node][page], offset]
        return gathered

    @cached_property
    def reference(self) -> NDArray[np.float64]:
        """softmax(q k^T / sqrt(dim)) v. Scores are of unit size, so exp needs no shift."""
        heads, chunk = self.heads, REFERENCE_CHUNK_TOKENS
        group = heads.q_heads // heads.kv_heads
        q = self.q.astype(np.float64).reshape(-1, heads.kv_heads, group, heads.qk_dim)
        q = q.swapaxes(0, 1).reshape(heads.kv_heads, -1, heads.qk_dim) / math.sqrt(heads.qk_dim)
        weighted = np.zeros((*q.shape[:2], heads.v_dim))
        total = np.zeros((*q.shape[:2], 1))
        for node in self.forest.nodes:
            rows = np.s_[:, node.first * group : node.end * group]
            for start in range(0, node.tokens, chunk):
                k, v = (self.gather(x, node, start, chunk).astype(float) for x in (self.k, self.v))
                weights = np.exp(q[rows] @ k.transpose(1, 2, 0))
                weighted[rows] += weights @ v.swapaxes(0, 1)
                total[rows] += weights.sum(-1, keepdims=True)
        out = (weighted / total).reshape(heads.kv_heads, -1, group, heads.v_dim)
        return out.swapaxes(0, 1).reshape(self.out_shape)

    def error(self, out: HostArray) -> float:
        """The relative L2 error of the worst request; infinite if anything is NaN."""
        wrong = np.square(out.astype(np.float64) - self.reference).sum((1, 2))
        worst = math.sqrt((wrong / np.square(self.reference).sum((1, 2))).max())
        return math.inf if math.isnan(worst) else worst
