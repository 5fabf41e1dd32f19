"""Workloads drawn at random, which nobody has tuned for."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count, islice

from trunkline.bench.workloads import Features, Heads, Workload, requests_of

KINDS = ("decode", "shared", "prefill", "extend", "latent", "training")
DENSE_KINDS = ("prefill", "training")
MOST_REQUESTS, MOST_TOKENS, MOST_QUERIES = 2048, 131_072, 512
RATIOS = (1, 2, 3, 4, 6, 7, 8, 12, 16)
KV_HEADS = (1, 2, 3, 4, 8, 16)
DIMS = (40, 64, 72, 80, 96, 112, 128, 160, 192, 256)
LATENT_HEADS = (4, 8, 16, 20, 32, 64, 128)
PAGE_SIZES = (1, 8, 16, 16, 32, 48, 64, 256, 512)
SOFTCAP = 5.0  # low, so that a kernel that left it out would fail the check
FEATURE_CHANCE = 0.12  # of each. Most draws have none, since only those have a peer.

LEAST_LOAD = 1 / 500
# A kind's loads advance by the golden ratio, which spreads them evenly however few there are.
STRIDE = 1.618034 / len(KINDS)
TRIES_PER_LENGTH = 50


@dataclass(frozen=True)
class Budget:
    """The largest call on a device, so that a draw takes about a second to measure."""

    flops: float
    values: float
    dtypes: tuple[str, ...]
    most_copies: int


CPU_BUDGET = Budget(6e9, 8e7, ("bfloat16", "float16", "float32"), 100)
GPU_BUDGET = Budget(4e12, 2e9, ("bfloat16", "float16"), 1000)


@dataclass(frozen=True)
class _Shape:
    heads: Heads
    batch: int
    shared: int
    own: int
    queries: int
    page_tokens: int | None

    def load(self, budget: Budget) -> float:
        """The share of the budget that a call takes."""
        heads, rows = self.heads, self.batch * self.queries * self.heads.q_heads
        row_values = rows * (heads.qk_dim + heads.v_dim)
        keys = self.shared + self.own - (self.queries - 1) / 2
        kv_values = (self.shared + self.batch * self.own) * heads.values_per_token
        return max(2 * row_values * keys / budget.flops, (kv_values + row_values) / budget.values)

    def is_quick_to_set_up(self, budget: Budget) -> bool:
        """Empty slots of pages are filled, and rows checked in fp64, at no cost to a call."""
        heads = self.heads
        slots = self.batch * (self.page_tokens or 0) * heads.values_per_token
        outputs = self.batch * self.queries * heads.q_heads * heads.v_dim
        return slots + 16 * outputs <= budget.values


def numbers(draws: int, kinds: Sequence[str]) -> list[int]:
    """Those of the first draws that are of these kinds."""
    return list(islice((number for number in count(1) if _kind(number) in kinds), draws))


def draw(number: int, seed: int, on_cpu: bool) -> Workload:
    rng, kind = random.Random(f"{seed} {number}"), _kind(number)
    budget = CPU_BUDGET if on_cpu else GPU_BUDGET
    load = LEAST_LOAD ** ((number + seed) * STRIDE % 1)
    shape = _shape_of_load(rng, kind, load, budget)
    most_copies = min(math.ceil(1 / shape.load(budget)), budget.most_copies)
    features = replace(_features(rng, kind, shape), most_copies=most_copies)
    dtype = rng.choice(budget.dtypes)
    least = shape.own if kind in DENSE_KINDS else max((shape.own + 1) // 2, shape.queries)
    levels = [[1, shape.shared]] * bool(shape.shared) + [[shape.batch, least, shape.own]]
    name = f"{number} {kind} {_describe(shape, features, dtype)}"
    requests = requests_of([levels])
    return Workload(name, kind, shape.heads, requests, shape.page_tokens, features, dtype)


def _kind(number: int) -> str:
    return KINDS[(number - 1) % len(KINDS)]


def _shape_of_load(rng: random.Random, kind: str, load: float, budget: Budget) -> _Shape:
    """Holds on to a length while it tries the rest, or short ones, which always fit, would win."""
    while True:
        tokens = round(MOST_TOKENS ** max(rng.random(), rng.random()))
        for _ in range(TRIES_PER_LENGTH):
            shape = _shape(rng, kind, tokens)
            if load / 2 < shape.load(budget) <= load and shape.is_quick_to_set_up(budget):
                return shape


def _shape(rng: random.Random, kind: str, tokens: int) -> _Shape:
    if kind == "latent":
        heads = Heads(rng.choice(LATENT_HEADS), 1, 576, 512, latent=True)
    else:
        kv_heads, dim = rng.choice(KV_HEADS), rng.choice(DIMS)
        heads = Heads(rng.choice(RATIOS) * kv_heads, kv_heads, dim, dim)
    batch = _log_uniform(rng, 2 if kind == "shared" else 1, MOST_REQUESTS)
    if kind in DENSE_KINDS:
        return _Shape(heads, batch, 0, tokens, tokens, None)
    queries = _log_uniform(rng, 2, MOST_QUERIES) if kind == "extend" else 1
    tokens = max(tokens, queries + (kind == "shared"))
    shares = kind == "shared" or (kind != "decode" and batch > 1 and rng.random() < 0.4)
    own = _log_uniform(rng, queries, max(tokens - 1, queries)) if shares else tokens
    return _Shape(heads, batch, tokens - own, own, queries, rng.choice(PAGE_SIZES))


def _features(rng: random.Random, kind: str, shape: _Shape) -> Features:
    if shape.heads.latent:
        return Features(fp8=rng.random() < FEATURE_CHANCE)
    window, softcap, alibi, sinks, fp8 = (rng.random() < FEATURE_CHANCE for _ in range(5))
    tokens = shape.shared + shape.own
    features = Features(
        window=_log_uniform(rng, -(-tokens // 8), tokens) if window else None,
        softcap=SOFTCAP * softcap,
        alibi=alibi,
        sinks=sinks,
        fp8=fp8 and shape.heads.qk_dim % 16 == 0 and kind != "training",
    )
    if kind in DENSE_KINDS:
        causal = window or rng.random() < 0.7
        return replace(features, prefill=True, causal=causal, backward=kind == "training")
    return replace(features, queries=shape.queries, head_major=rng.random() < 0.5)


def _describe(shape: _Shape, features: Features, dtype: str) -> str:
    heads = shape.heads
    words = {
        f"{heads.q_heads}/{heads.kv_heads}x{heads.qk_dim}": True,
        dtype.replace("loat", ""): True,
        f"{shape.shared}+" * bool(shape.shared) + f"{shape.batch}x{shape.own}": True,
        f"q{features.queries}": features.queries > 1,
        f"p{shape.page_tokens}": shape.page_tokens,
        "full": not features.causal,
        "head-major": features.head_major,
        "fp8": features.fp8,
        f"w{features.window}": features.window,
        "softcap": features.softcap,
        "alibi": features.alibi,
        "sinks": features.sinks,
    }
    return " ".join(word for word, applies in words.items() if applies)


def _log_uniform(rng: random.Random, least: int, most: int) -> int:
    return round(math.exp(rng.uniform(math.log(least), math.log(most))))
