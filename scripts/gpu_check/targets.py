"""The speed targets, beside what the benchmarks measured."""

import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpu_check.machine import Gpu

MET, MISSED, NOT_MEASURED, OTHER_GPU = "met", "missed", "not measured", "set for H100 and H200"
AT_MOST, AT_LEAST = "at most", "at least"
LARGE_BYTES = 100e6
MLA_SHARED = ("mla-16-shared", "mla-16-rollouts")
PREFILLS = tuple(f"{mask}-{k}k" for k in (2, 4, 8, 16) for mask in ("causal", "full"))

Figures = Mapping[str, Any]
"""What `trunkline bench --json` wrote."""
Values = dict[str, float | None]
"""By shape. None where there should be a figure and is none."""


@dataclass(frozen=True)
class Target:
    name: str
    bound: str
    limit: float
    measured: float | None
    verdict: str
    note: str


def _shapes(figures: Figures, suite: str = "", over_bytes: float = 0) -> dict[str, Figures]:
    """Each shape's ratios. Those that were skipped or never reached have none."""
    unmeasured = [*figures.get("skipped", ()), *figures.get("pending", ())]
    return {name: {} for name in unmeasured} | {
        result["name"]: result["ratios"]
        for result in figures.get("results", ())
        if suite in ("", result["suite"]) and result["distinct_kv_bytes"] > over_bytes
    }


def _to_floor(shapes: dict[str, Figures]) -> Values:
    return {name: ratios.get("to_floor") for name, ratios in shapes.items()}


def _to_peer(shapes: dict[str, Figures]) -> Values:
    gains = {name: ratios.get("over_best_peer") for name, ratios in shapes.items()}
    return {name: gain and 1 / gain for name, gain in gains.items()}


def _rates(figures: Figures, shape: str) -> tuple[Values, Values]:
    """The percentage of the measured bandwidth that trunkline reached, and its TFLOP/s."""
    for result in figures.get("results", ()):
        if result["name"] == shape and result["ratios"]:  # a wrong output has none
            seconds = result["timings"]["trunkline"]["seconds"]
            share = result["least_bytes"] / seconds / result["limits"]["bytes_per_second"]
            return {shape: 100 * share}, {shape: result["flops"] / seconds / 1e12}
    return {}, {}


def _time_ratio(figures: Figures, shape: str, other: str) -> float | None:
    """trunkline's time on one shape, over its time on another."""
    seconds = {
        result["name"]: result["timings"]["trunkline"]["seconds"]
        for result in figures.get("results", ())
        if result["name"] in (shape, other) and result["ratios"]
    }
    return seconds[shape] / seconds[other] if len(seconds) == 2 else None


def _over_cudnn(figures: Figures) -> Values:
    """trunkline's speed over cuDNN's. Where it did not run, a slower peer proves nothing."""
    gains: Values = {f"backward-{name}": None for name in PREFILLS}
    for result in figures.get("results", ()):
        if result["timings"].get("per request", {}).get("kernel", "").startswith("cuDNN"):
            gains[result["name"]] = result["ratios"].get("over_best_peer")
    return gains


def _planning_us(figures: Figures, batch: str) -> Values:
    return {
        cost["batch"]: cost["seconds"] * 1e6
        for cost in figures.get("costs", ())
        if cost["batch"].startswith(batch) and cost["call"].endswith("on the GPU")
    }


def _hold(name: str, bound: str, limit: float, values: Values, mean: bool, applies: bool) -> Target:
    known = {shape: value for shape, value in values.items() if value is not None}
    if not known:
        return Target(name, bound, limit, None, NOT_MEASURED, "")
    sign = 1 if bound == AT_MOST else -1
    worst = max(known, key=lambda shape: sign * known[shape])
    measured = statistics.geometric_mean(known.values()) if mean else known[worst]
    gaps = len(values) - len(known)
    if not applies:
        verdict = OTHER_GPU
    elif sign * (measured - limit) > 0 and not (mean and gaps):  # one shape settles a worst case
        verdict = MISSED
    else:
        verdict = NOT_MEASURED if gaps else MET
    note = f"worst: {worst}" + (f"; no figure for {gaps} of the run's shapes" if gaps else "")
    return Target(name, bound, limit, measured, verdict, note)


def hold_to_targets(benchmarks: Mapping[str, Figures], gpu: Gpu | None) -> Sequence[Target]:
    floor, peers, sm80, planning, mla, prefill, features = (
        benchmarks.get(f"bench-{label}", {})
        for label in ("floor", "peers", "sm80", "planning", "mla", "prefill", "features")
    )
    shared = _to_floor(_shapes(floor, "gpu-shared"))
    large = _to_floor(_shapes(floor, "gpu-unshared", LARGE_BYTES))
    shared_peer, unshared_peer = (
        _to_peer(_shapes(peers, suite)) for suite in ("gpu-shared", "gpu-unshared")
    )
    small_batch = _planning_us(planning, "256 requests of 8k")
    large_batch = _planning_us(planning, "1,024 requests of 32k")
    (bandwidth, _), (_, tflops) = _rates(mla, "mla-16"), _rates(mla, "mla-128")
    mla_shared = {name: _to_floor(_shapes(mla)).get(name) for name in MLA_SHARED}
    prefill_peer = {name: _to_peer(_shapes(prefill)).get(name) for name in PREFILLS}
    fp8_prefill = {name: _time_ratio(prefill, name, f"{name}-fp8") for name in PREFILLS}
    fp8_cache = {"fp8-cache": _time_ratio(features, "bf16-cache", "fp8-cache")}
    window = {"window": _time_ratio(features, "window", "bf16-cache")}
    backward = _over_cudnn(benchmarks.get("bench-backward", {}))
    mean, worst = True, False
    rows = [
        ("gpu-shared: time / floor, geometric mean", AT_MOST, 1.2, shared, mean),
        ("gpu-shared: time / floor, worst", AT_MOST, 1.5, shared, worst),
        ("gpu-shared: time / best peer, worst", AT_MOST, 1.0, shared_peer, worst),
        ("gpu-unshared over 100 MB: time / floor, worst", AT_MOST, 1.1, large, worst),
        ("gpu-unshared: time / best peer, worst", AT_MOST, 1.0, unshared_peer, worst),
        ("planning 256 requests of 8k, us", AT_MOST, 30, small_batch, worst),
        ("planning 1,024 requests of 32k, us", AT_MOST, 150, large_batch, worst),
        ("forced sm80: time / floor, geometric mean", AT_MOST, 1.6, _to_floor(_shapes(sm80)), mean),
        ("mla-16: % of the memory bandwidth", AT_LEAST, 90, bandwidth, worst),
        ("mla-128: TFLOP/s", AT_LEAST, 600, tflops, worst),
        ("gpu-mla, shared: time / floor, worst", AT_MOST, 1.4, mla_shared, worst),
        ("gpu-backward: speed / cuDNN's, worst", AT_LEAST, 0.9, backward, worst),
        ("gpu-prefill, bf16: time / best peer, worst", AT_MOST, 1.0, prefill_peer, worst),
        ("gpu-prefill: gain of FP8 over bf16, worst", AT_LEAST, 1.4, fp8_prefill, worst),
        ("fp8-cache: gain over a bf16 cache", AT_LEAST, 1.7, fp8_cache, worst),
        ("window: time / that of its tokens alone", AT_MOST, 1.1, window, worst),
    ]
    applies = bool(gpu and re.search(r"H[12]00", gpu.name))
    return [_hold(*row, applies) for row in rows]
