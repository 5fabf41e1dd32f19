"""Decode through a plan: a forest filled with random values, and its fp64 answer."""

import math
from functools import cached_property, partial
from typing import Any

import numpy as np

import trunkline as tl
from trunkline._arrays import FLOAT8, numpy_dtype
from trunkline.bench.arrays import NUMPY, Array, Arrays
from trunkline.bench.devices import Cpu, Device, copies_for
from trunkline.bench.forest import PAGE_TOKENS, Forest, Node
from trunkline.bench.race import OURS, UNSHARED, Contestant, refusals
from trunkline.bench.scoring import Scoring
from trunkline.bench.values import DTYPES, noise, worst_error
from trunkline.bench.workloads import PLAIN_DECODE, Features, Heads

REFERENCE_CHUNK_TOKENS = 256
ALL = slice(None)


def reference_row_bytes(heads: Heads) -> int:
    """What the fp64 check holds at its peak, for each head of each query."""
    return 8 * (2 * heads.qk_dim + 3 * heads.v_dim + 3 * REFERENCE_CHUNK_TOKENS)


class Decode:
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
        positions = lengths + np.arange(-features.queries, 0)
        self.flops = heads.flops_per_key * features.keys_seen(positions, lengths)

    def put_layers(self, device: Device) -> list[tuple[Any, Any]]:
        """The copies of K and V that a contestant rotates through."""
        copies = copies_for(self.distinct_kv_bytes, self.features.most_copies)

        def put(pages: Array) -> list[Any]:
            if not self.features.head_major:
                return device.put(pages, copies)
            by_head = pages.swapaxes(1, 2)
            pools = device.put(by_head.reshape(-1), copies)
            return [pool.reshape(by_head.shape).swapaxes(1, 2) for pool in pools]

        if self.heads.latent:
            return [(k, k[..., : self.heads.v_dim]) for k in put(self.k)]
        return list(zip(put(self.k), put(self.v), strict=True))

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


def enter_decode(
    case: Decode, device: Device, batch_invariant: bool = False
) -> tuple[tl.Plan, dict[str, Contestant]]:
    """Returns the plan that shares, and trunkline with and without sharing."""
    (q,), layers = device.put(case.q, 1), case.put_layers(device)
    plans, contestants = {}, {}
    for name, share in {OURS: True, UNSHARED: False}.items():
        with refusals():
            plans[name] = plan = tl.plan(
                q,
                *layers[0],
                *case.batch,
                cu_seqlens_q=case.cu_seqlens_q,
                causal=case.features.causal,
                window=case.features.bounds,
                share=share,
                batch_invariant=batch_invariant,
            )
        outs = device.put(case.arrays.full(case.out_shape, np.nan, DTYPES[case.dtype]), len(layers))
        calls = [
            partial(plan.run, q, *layer, out=out, **case.scoring.options)
            for layer, out in zip(layers, outs, strict=True)
        ]
        sweep = device.sweep(calls)
        contestants[name] = Contestant(sweep, device.fetch, case.dtype, plan.stats.kernel)
    return plans[OURS], contestants


def require_supported(heads: Heads, dtype: str, device: Device) -> None:
    """Asks the library. An empty batch goes first, since it takes no memory at any head shape."""
    for place, requests in ((Cpu(), 0), (device, 1)):
        cache = (requests, PAGE_TOKENS, heads.kv_heads)
        shapes = (
            (requests, heads.q_heads, heads.qk_dim),
            (*cache, heads.qk_dim),
            (*cache, heads.v_dim),
        )
        with refusals():
            q, k, v = (place.put(np.zeros(shape, DTYPES[dtype]), 1)[0] for shape in shapes)
            tl.plan(q, k, v, np.zeros((requests, 1), np.int32), np.ones(requests, np.int32))
