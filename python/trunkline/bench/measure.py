"""One workload, measured: trunkline, its peers and the floor, side by side."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from trunkline._arrays import FLOAT8, numpy_dtype
from trunkline.bench.decode import Decode, enter_decode, reference_row_bytes
from trunkline.bench.devices import BenchDevice, Limits, copies_for
from trunkline.bench.forest import PAGE_TOKENS, Forest
from trunkline.bench.planning import planning_seconds
from trunkline.bench.prefill import Prefill, enter_prefill
from trunkline.bench.race import CASCADE, PER_REQUEST, CannotRun, Contestant, race
from trunkline.bench.result import Result
from trunkline.bench.training import Training, enter_training
from trunkline.bench.values import DTYPES
from trunkline.bench.workloads import Workload

GPU_LATENT_PAGE_TOKENS = 64  # what MLA kernels, and so the engines that call them, use
PREFILL_COPIES = 10  # of its arrays: ours, and the peer's, which may be wider, with their outputs

Entries = dict[str, Callable[[], Contestant]]


@dataclass(frozen=True)
class Method:
    dtype: str
    rounds: int
    with_peers: bool
    batch_invariant: bool
    page_tokens: int | None
    """None leaves it to each workload."""
    interfaces: Sequence[str]


def measure(workload: Workload, device: BenchDevice, method: Method) -> Result:
    dtype = workload.dtype or method.dtype
    case: Decode | Prefill
    if workload.features.prefill:
        case = _prefill_that_fits(workload, device, dtype)
        if isinstance(case, Training):
            contestants = enter_training(case, device, method.batch_invariant)
        else:
            contestants = enter_prefill(case, device, method.batch_invariant)
        page_size = planning = stats = None
    else:
        case = _decode_that_fits(workload, device, dtype, method)
        plan, contestants = enter_decode(case, device, method.batch_invariant)
        # Before the race, which then checks the plan that this leaves.
        planning = planning_seconds(plan, case.batch, device, case.cu_seqlens_q)
        page_size, stats = case.forest.page_tokens, plan.stats

    left_out = {}
    entries = _peers(case, device) if method.with_peers else {}
    for name, entry in (entries | _interfaces(method.interfaces, case, device)).items():
        try:
            contestants[name] = entry()
        except CannotRun as reason:
            left_out[name] = str(reason)

    trials: list[Limits] = []
    timings = race(
        case, contestants, method.rounds, lambda: trials.append(device.try_limits(case.dtype))
    )
    limits = Limits.best(trials)
    return Result(
        name=workload.name,
        suite=workload.suite,
        requests=len(workload.requests),
        page_size=page_size,
        distinct_kv_bytes=case.distinct_kv_bytes,
        least_bytes=case.least_bytes,
        kv_bytes_read=stats.kv_bytes_read if stats else case.distinct_kv_bytes,
        kv_bytes_saved=stats.kv_bytes_saved if stats else 0,
        workspace_bytes=stats.workspace_bytes if stats else None,
        flops=case.flops,
        limits=limits,
        floor_seconds=limits.floor(case.least_bytes, case.flops),
        planning_seconds=planning,
        timings=timings,
        left_out=left_out,
    )


def _peers(case: Decode | Prefill, device: BenchDevice) -> Entries:
    from trunkline.bench.decode_peers import enter_peer
    from trunkline.bench.prefill_peer import enter_prefill_peer

    if not case.features.has_peer:
        return {}
    if isinstance(case, Prefill):
        return {PER_REQUEST: partial(enter_prefill_peer, case, device)}
    names = (PER_REQUEST, CASCADE) if case.forest.shares else (PER_REQUEST,)
    return {name: partial(enter_peer, name, case, device) for name in names}


def _interfaces(names: Sequence[str], case: Decode | Prefill, device: BenchDevice) -> Entries:
    if not names:
        return {}
    from trunkline.bench.interfaces import able_to_run, enter_interface

    return {name: partial(enter_interface, name, case, device) for name in able_to_run(names, case)}


def _prefill_that_fits(workload: Workload, device: BenchDevice, dtype: str) -> Prefill:
    if not device.times_prefill:
        raise CannotRun("only decode is timed on this device")
    case = (Training if workload.features.backward else Prefill)(workload, dtype, device.arrays)
    _require_memory(PREFILL_COPIES * case.least_bytes, device)
    return case


def _decode_that_fits(
    workload: Workload, device: BenchDevice, dtype: str, method: Method
) -> Decode:
    heads, features = workload.heads, workload.features
    usual = GPU_LATENT_PAGE_TOKENS if heads.latent and device.name != "cpu" else PAGE_TOKENS
    page_tokens = method.page_tokens or workload.page_tokens or usual
    forest = Forest(workload.requests, page_tokens)
    element = DTYPES[dtype].itemsize
    token_bytes = heads.values_per_token * numpy_dtype(FLOAT8 if features.fp8 else dtype).itemsize
    copies = copies_for(forest.seen_tokens(features.reach) * token_bytes, features.most_copies)
    copies *= 1 + len(method.interfaces)
    # The case itself, which the reference and the peers read, is one more copy.
    needed = (copies + 1) * forest.pages * page_tokens * token_bytes
    # Each copy has an output with sharing and one without.
    row_bytes = (2 * heads.qk_dim + 2 * copies * heads.v_dim) * element + reference_row_bytes(heads)
    needed += forest.requests * features.queries * heads.q_heads * row_bytes
    _require_memory(needed, device)
    return Decode(forest, heads, dtype, device.arrays, features)


def _require_memory(needed: int, device: BenchDevice) -> None:
    if needed > 0.6 * device.memory_bytes:
        raise CannotRun(
            f"its caches, queries and outputs need {needed / 1e9:,.1f} GB, "
            f"too much of the device's {device.memory_bytes / 1e9:.1f} GB"
        )
