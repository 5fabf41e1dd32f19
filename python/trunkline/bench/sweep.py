"""Workloads drawn at random, which nobody has tuned for, and the worst of their results."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from trunkline.bench import report
from trunkline.bench.measure import Result
from trunkline.bench.race import OURS
from trunkline.bench.workloads import Features, Heads, Workload, requests_of

WORST_SHOWN = 5
SHORTEST_SECONDS = 50e-6  # below this, a call's fixed cost hides its kernel
# The most FLOPs and the most values for a call, so that a draw takes seconds to measure.
CPU_BUDGET = 4e9, 5e7
GPU_BUDGET = 4e12, 2e9
BUDGETS_PER_TURN = 4
MOST_REQUESTS = 2048


def draw(count: int, seed: int, on_cpu: bool) -> list[Workload]:
    """A larger count begins with the same workloads."""
    drawn = islice(_within_budget(random.Random(seed), on_cpu), count)
    return [replace(each, name=f"{i} {each.name}") for i, each in enumerate(drawn, 1)]


def worst(results: Sequence[Result]) -> list[str]:
    """A table of those that are furthest from the floor, and one of those that gain least."""
    ratios = [(result, result.ratios()) for result in results]
    slow = [
        (ratio["to_floor"], result.name)
        for result, ratio in ratios
        if (result.seconds(OURS) or 0) > SHORTEST_SECONDS
    ]
    gains = [(x["over_best_peer"], result.name) for result, x in ratios if "over_best_peer" in x]
    tables = {
        f"Furthest from the floor, of those over {SHORTEST_SECONDS * 1e6:.0f} us": sorted(slow)[
            ::-1
        ],
        "Least gain over the best peer": sorted(gains),
    }
    return [
        report.table([[title, ""], *([name, f"{x:.2f}x"] for x, name in rows[:WORST_SHOWN])])
        for title, rows in tables.items()
        if rows
    ]


def _within_budget(rng: random.Random, on_cpu: bool) -> Iterator[Workload]:
    most_flops, most_values = CPU_BUDGET if on_cpu else GPU_BUDGET
    while True:
        ratio, kv_heads = rng.choice((1, 2, 3, 4, 6, 7, 8, 12, 16)), rng.choice((1, 2, 3, 4, 8, 16))
        dim = rng.choice((40, 64, 72, 80, 96, 112, 128, 160, 192, 256))
        heads = Heads(ratio * kv_heads, kv_heads, dim, dim)
        batch, tokens = _log_uniform(rng, MOST_REQUESTS), _log_uniform(rng, 131_072)
        kind = rng.choice(("decode", "decode", "shared", "shared", "prefill", "training"))
        shared = rng.randint(0, tokens - 1) if kind == "shared" and batch > 1 else 0
        scores = batch * tokens * (tokens / 2 if kind in ("prefill", "training") else 1)
        values = (shared + batch * (tokens - shared)) * heads.values_per_token
        # Checking a value of the output costs the benchmark far more than reading one of K or V.
        outputs = batch * heads.q_heads * dim * (tokens if kind in ("prefill", "training") else 10)
        load = max(4 * dim * heads.q_heads * scores / most_flops, (values + outputs) / most_values)
        if load <= 1:
            dtype = rng.choice(("bfloat16", "float16", "float32")[: 3 if on_cpu else 2])
            drawn = _workload(rng, kind, heads, (batch, shared, tokens - shared), dtype)
            most_copies = math.ceil(BUDGETS_PER_TURN / max(load, batch / MOST_REQUESTS))
            yield replace(drawn, features=replace(drawn.features, most_copies=most_copies))


def _workload(
    rng: random.Random, kind: str, heads: Heads, sizes: tuple[int, int, int], dtype: str
) -> Workload:
    batch, shared, own = sizes
    words = [kind, f"{heads.q_heads}/{heads.kv_heads}x{heads.qk_dim}", dtype.replace("loat", "")]
    if kind in ("prefill", "training"):
        features = Features(True, rng.random() < 0.7, backward=kind == "training")
        words += [f"{batch}x{own}", "causal" if features.causal else "full"]
        page_tokens, levels = None, [[batch, own]]
    else:
        features = Features(fp8=heads.qk_dim % 16 == 0 and rng.random() < 0.15)
        features = replace(features, head_major=rng.random() < 0.5)
        page_tokens = rng.choice((1, 8, 16, 16, 32, 48, 64, 256, 512))
        levels = [*([[1, shared]] if shared else []), [batch, (own + 1) // 2, own]]
        words += [f"{shared}+" * bool(shared) + f"{batch}x{own}", f"p{page_tokens}"]
        words += ["head-major"] * features.head_major + ["fp8"] * features.fp8
    requests = requests_of([levels])
    return Workload(" ".join(words), "sweep", heads, requests, page_tokens, features, dtype)


def _log_uniform(rng: random.Random, most: int) -> int:
    return round(math.exp(rng.uniform(0, math.log(most))))
