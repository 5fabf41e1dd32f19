"""One workload, measured: trunkline, its peers and the floor, side by side."""

from dataclasses import dataclass, replace

from trunkline._arrays import numpy_dtype
from trunkline.bench.case import DTYPES, FLOAT8, Case, reference_row_bytes
from trunkline.bench.devices import BenchDevice, Limits, copies_for
from trunkline.bench.forest import PAGE_TOKENS, Forest
from trunkline.bench.planning import planning_seconds
from trunkline.bench.prefill import Prefill, enter_prefill
from trunkline.bench.race import (
    CASCADE,
    DETERMINISTIC,
    OURS,
    PEERS,
    PER_REQUEST,
    UNSHARED,
    CannotRun,
    Checked,
    Contestant,
    Timing,
    enter_trunkline,
    race,
)
from trunkline.bench.training import Training, enter_training
from trunkline.bench.workloads import Workload

GPU_LATENT_PAGE_TOKENS = 64  # what MLA kernels, and so the engines that call them, use
PREFILL_COPIES = 10  # of its arrays: ours, and the peer's, which may be wider, with their outputs


@dataclass(frozen=True)
class Method:
    dtype: str
    rounds: int
    with_peers: bool
    batch_invariant: bool
    page_tokens: int | None
    """None leaves it to each workload."""


@dataclass(frozen=True)
class Result:
    name: str
    suite: str
    requests: int
    page_size: int | None
    """None for prefill, which is dense. Its one call also plans, in memory of its own."""
    distinct_kv_bytes: int
    least_bytes: int
    """What the floor counts: the distinct KV, Q and the output."""
    kv_bytes_read: int
    kv_bytes_saved: int
    workspace_bytes: int | None
    flops: int
    limits: Limits
    floor_seconds: float
    planning_seconds: float | None
    timings: dict[str, Timing]
    peers_left_out: dict[str, str]

    def seconds(self, contestant: str) -> float | None:
        """A wrong answer has no time."""
        timing = self.timings.get(contestant)
        return timing.seconds if timing and timing.correct else None

    @property
    def is_right(self) -> bool:
        return all(timing.correct for name, timing in self.timings.items() if name not in PEERS)

    def ratios(self) -> dict[str, float]:
        """Our time over the floor, then others' times over ours."""
        if not (ours := self.seconds(OURS)):
            return {}
        others = {
            "over_unshared": self.seconds(UNSHARED),
            "over_deterministic": self.seconds(DETERMINISTIC),
            "over_best_peer": min(filter(None, map(self.seconds, PEERS)), default=None),
            "over_per_request": self.seconds(PER_REQUEST),
        }
        speedups = {name: seconds / ours for name, seconds in others.items() if seconds}
        return {"to_floor": ours / self.floor_seconds, **speedups}


def measure(workload: Workload, device: BenchDevice, method: Method) -> Result:
    method = replace(method, dtype=workload.dtype or method.dtype)
    if workload.features.prefill:
        return _measure_prefill(workload, device, method)
    case = _case_that_fits(workload, device, method)
    plan, contestants = enter_trunkline(case, device, method.batch_invariant)
    # First, so that the race checks the plan that it leaves.
    planning = planning_seconds(plan, case.batch, device, case.cu_seqlens_q)
    left_out = {}
    if method.with_peers and workload.features.is_plain:
        from trunkline.bench.peers import enter_peer

        shares = case.forest.distinct_tokens < case.forest.total_tokens
        for name in (PER_REQUEST, CASCADE) if shares else (PER_REQUEST,):
            try:
                contestants[name] = enter_peer(name, case, device)
            except CannotRun as reason:
                left_out[name] = str(reason)

    timings, limits = _race_with_limits(case, contestants, device, method.dtype, method.rounds)
    stats = plan.stats
    return Result(
        name=workload.name,
        suite=workload.suite,
        requests=case.forest.requests,
        page_size=case.forest.page_tokens,
        distinct_kv_bytes=case.distinct_kv_bytes,
        least_bytes=case.least_bytes,
        kv_bytes_read=stats.kv_bytes_read,
        kv_bytes_saved=stats.kv_bytes_saved,
        workspace_bytes=stats.workspace_bytes,
        flops=case.flops,
        limits=limits,
        floor_seconds=limits.floor(case.least_bytes, case.flops),
        planning_seconds=planning,
        timings=timings,
        peers_left_out=left_out,
    )


def _measure_prefill(workload: Workload, device: BenchDevice, method: Method) -> Result:
    if not device.times_prefill:
        raise CannotRun("only decode is timed on this device")
    kind = Training if workload.features.backward else Prefill
    case = kind(workload, method.dtype, device.arrays)
    _require_memory(PREFILL_COPIES * case.least_bytes, device)
    if isinstance(case, Training):
        contestants = enter_training(case, device, method.batch_invariant)
    else:
        contestants = {OURS: enter_prefill(case, device, method.batch_invariant)}
    left_out = {}
    if method.with_peers and workload.features.is_plain and not workload.features.fp8:
        from trunkline.bench.prefill_peer import enter_prefill_peer

        try:
            contestants[PER_REQUEST] = enter_prefill_peer(case, device)
        except CannotRun as reason:
            left_out[PER_REQUEST] = str(reason)

    timings, limits = _race_with_limits(case, contestants, device, case.dtype, method.rounds)
    return Result(
        name=workload.name,
        suite=workload.suite,
        requests=case.batch,
        page_size=None,
        distinct_kv_bytes=case.distinct_kv_bytes,
        least_bytes=case.least_bytes,
        kv_bytes_read=case.distinct_kv_bytes,
        kv_bytes_saved=0,
        workspace_bytes=None,
        flops=case.flops,
        limits=limits,
        floor_seconds=limits.floor(case.least_bytes, case.flops),
        planning_seconds=None,
        timings=timings,
        peers_left_out=left_out,
    )


def _race_with_limits(
    case: Checked, contestants: dict[str, Contestant], device: BenchDevice, dtype: str, rounds: int
) -> tuple[dict[str, Timing], Limits]:
    trials: list[Limits] = []

    def try_limits() -> None:
        trials.append(device.try_limits(dtype))

    return race(case, contestants, rounds, after_round=try_limits), Limits.best(trials)


def _case_that_fits(workload: Workload, device: BenchDevice, method: Method) -> Case:
    heads, features, dtype = workload.heads, workload.features, method.dtype
    usual = GPU_LATENT_PAGE_TOKENS if heads.latent and device.name != "cpu" else PAGE_TOKENS
    page_tokens = method.page_tokens or workload.page_tokens or usual
    forest = Forest(workload.requests, page_tokens)
    element = DTYPES[dtype].itemsize
    token_bytes = heads.values_per_token * numpy_dtype(FLOAT8 if features.fp8 else dtype).itemsize
    copies = copies_for(forest.seen_tokens(features.reach) * token_bytes, features.most_copies)
    # The case itself, which the reference and the peers read, is one more copy.
    needed = (copies + 1) * forest.pages * page_tokens * token_bytes
    # Each copy has an output with sharing and one without.
    row_bytes = (2 * heads.qk_dim + 2 * copies * heads.v_dim) * element + reference_row_bytes(heads)
    needed += forest.requests * features.queries * heads.q_heads * row_bytes
    _require_memory(needed, device)
    return Case(forest, heads, dtype, device.arrays, features)


def _require_memory(needed: int, device: BenchDevice) -> None:
    if needed > 0.6 * device.memory_bytes:
        raise CannotRun(
            f"its caches, queries and outputs need {needed / 1e9:,.1f} GB, "
            f"too much of the device's {device.memory_bytes / 1e9:.1f} GB"
        )
