"""The speed targets, beside what the benchmarks measured."""

import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpu_check.machine import Gpu

MET, MISSED, NOT_MEASURED, OTHER_GPU = "met", "missed", "not measured", "set for H100 and H200"
LARGE_BYTES = 100e6

Figures = Mapping[str, Any]
"""What `trunkline bench --json` wrote."""
Values = dict[str, float | None]
"""By shape. None where there should be a figure and is none."""


@dataclass(frozen=True)
class Target:
    name: str
    at_most: float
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


def _planning_us(figures: Figures, batch: str) -> Values:
    return {
        cost["batch"]: cost["seconds"] * 1e6
        for cost in figures.get("costs", ())
        if cost["batch"].startswith(batch) and cost["call"].endswith("on the GPU")
    }


def _hold(name: str, at_most: float, values: Values, mean: bool, applies: bool) -> Target:
    known = {shape: value for shape, value in values.items() if value is not None}
    if not known:
        return Target(name, at_most, None, NOT_MEASURED, "")
    worst = max(known, key=known.__getitem__)
    measured = statistics.geometric_mean(known.values()) if mean else known[worst]
    gaps = len(values) - len(known)
    if not applies:
        verdict = OTHER_GPU
    elif measured > at_most and not (mean and gaps):  # one bad shape settles a worst case
        verdict = MISSED
    else:
        verdict = NOT_MEASURED if gaps else MET
    note = f"worst: {worst}" + (f"; no figure for {gaps} of the run's shapes" if gaps else "")
    return Target(name, at_most, measured, verdict, note)


def hold_to_targets(benchmarks: Mapping[str, Figures], gpu: Gpu | None) -> Sequence[Target]:
    floor, peers, sm80, planning = (
        benchmarks.get(f"bench-{label}", {}) for label in ("floor", "peers", "sm80", "planning")
    )
    shared = _to_floor(_shapes(floor, "gpu-shared"))
    large = _to_floor(_shapes(floor, "gpu-unshared", LARGE_BYTES))
    shared_peer, unshared_peer = (
        _to_peer(_shapes(peers, suite)) for suite in ("gpu-shared", "gpu-unshared")
    )
    small_batch = _planning_us(planning, "256 requests of 8k")
    large_batch = _planning_us(planning, "1,024 requests of 32k")
    mean, worst = True, False
    rows = [
        ("gpu-shared: time / floor, geometric mean", 1.2, shared, mean),
        ("gpu-shared: time / floor, worst", 1.5, shared, worst),
        ("gpu-shared: time / best peer, worst", 1.0, shared_peer, worst),
        ("gpu-unshared over 100 MB: time / floor, worst", 1.1, large, worst),
        ("gpu-unshared: time / best peer, worst", 1.0, unshared_peer, worst),
        ("planning 256 requests of 8k, us", 30, small_batch, worst),
        ("planning 1,024 requests of 32k, us", 150, large_batch, worst),
        ("forced sm80: time / floor, geometric mean", 1.6, _to_floor(_shapes(sm80)), mean),
    ]
    applies = bool(gpu and re.search(r"H[12]00", gpu.name))
    return [_hold(*row, applies) for row in rows]
