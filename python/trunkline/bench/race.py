"""Times contestants in turn, and checks all that they return."""

import statistics
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any, Protocol

import numpy as np

import trunkline as tl
from trunkline.bench.arrays import Array
from trunkline.bench.case import DTYPES, TOLERANCES, Case
from trunkline.bench.devices import Cpu, Device, Sweep, copies_for
from trunkline.bench.forest import PAGE_TOKENS
from trunkline.bench.workloads import Heads

OURS, UNSHARED, PER_REQUEST, CASCADE = "trunkline", "share=False", "per request", "cascade"
DETERMINISTIC = "deterministic"
PEERS = (PER_REQUEST, CASCADE)
PUBLIC_ATTENTION = "scaled_dot_product_attention"

# New threads can start on one core, and the system takes a while to spread them.
WARM_UP_SECONDS = 0.25


class CannotRun(Exception):
    """A workload or a peer is left out, for the reason in the message."""


class Checked(Protocol):
    """A case of decode or of prefill."""

    @property
    def reference(self) -> Array: ...

    def error(self, out: Array) -> float: ...


@dataclass(frozen=True)
class Contestant:
    sweep: Sweep
    fetch: Callable[[Any], Array]
    """Turns what a call returned into the case's `out_shape`."""
    dtype: str
    kernel: str


@dataclass(frozen=True)
class Timing:
    seconds: float
    error: float
    correct: bool
    dtype: str
    kernel: str


def require_supported(heads: Heads, dtype: str, device: Device) -> None:
    """Asks the library. An empty batch goes first, since it takes no memory at any head shape."""
    for place, requests in ((Cpu(), 0), (device, 1)):
        cache = (requests, PAGE_TOKENS, heads.kv_heads)
        shapes = (
            (requests, heads.q_heads, heads.qk_dim),
            (*cache, heads.qk_dim),
            (*cache, heads.v_dim),
        )
        try:
            q, k, v = (place.put(np.zeros(shape, DTYPES[dtype]), 1)[0] for shape in shapes)
            tl.plan(q, k, v, np.zeros((requests, 1), np.int32), np.ones(requests, np.int32))
        except (ValueError, TypeError) as error:
            raise CannotRun(str(error)) from None


def _put_pages(case: Case, cache: Array, device: Device, copies: int) -> list[Any]:
    if not case.features.head_major:
        return device.put(cache, copies)
    by_head = cache.swapaxes(1, 2)
    pools = device.put(by_head.reshape(-1), copies)
    return [pool.reshape(by_head.shape).swapaxes(1, 2) for pool in pools]


def enter_trunkline(
    case: Case, device: Device, batch_invariant: bool = False
) -> tuple[tl.Plan, dict[str, Contestant]]:
    """Returns the plan that shares, and trunkline with and without sharing."""
    copies = copies_for(case.distinct_kv_bytes, case.features.most_copies)
    (q,), keys = device.put(case.q, 1), _put_pages(case, case.k, device, copies)
    if case.heads.latent:
        values = [k[..., : case.heads.v_dim] for k in keys]
    else:
        values = _put_pages(case, case.v, device, copies)
    plans, contestants = {}, {}
    for name, share in {OURS: True, UNSHARED: False}.items():
        try:
            plans[name] = plan = tl.plan(
                q,
                keys[0],
                values[0],
                *case.batch,
                cu_seqlens_q=case.cu_seqlens_q,
                causal=case.features.causal,
                window=case.features.bounds,
                share=share,
                batch_invariant=batch_invariant,
            )
        except (ValueError, TypeError) as error:
            raise CannotRun(str(error)) from None
        outs = device.put(case.arrays.full(case.out_shape, np.nan, DTYPES[case.dtype]), copies)
        layers = zip(keys, values, outs, strict=True)
        run = partial(plan.run, **case.scoring.options)
        sweep = device.sweep([partial(run, q, k, v, out=out) for k, v, out in layers])
        contestants[name] = Contestant(sweep, device.fetch, case.dtype, plan.stats.kernel)
    return plans[OURS], contestants


def race(
    case: Checked,
    contestants: dict[str, Contestant],
    rounds: int,
    after_round: Callable[[], None] = lambda: None,
) -> dict[str, Timing]:
    _ = case.reference  # now, so that its BLAS threads have stopped spinning after the warm-up
    warm_at = time.perf_counter() + WARM_UP_SECONDS
    for contestant in cycle(contestants.values()):
        if time.perf_counter() >= warm_at:
            break
        contestant.sweep()

    samples: dict[str, list[float]] = {name: [] for name in contestants}
    errors = dict.fromkeys(contestants, 0.0)
    order = deque(contestants.items())
    for _round in range(rounds):
        for name, contestant in order:
            # What ran last leaves threads spinning or asleep, and the clock high or low. After an
            # untimed sweep, each contestant is timed in a state of its own making.
            contestant.sweep()
            seconds, outputs = contestant.sweep()
            samples[name].append(seconds)
            errors[name] = max(errors[name], *(case.error(contestant.fetch(x)) for x in outputs))
        after_round()
        order.rotate(-1)

    return {
        name: Timing(
            seconds=statistics.median(samples[name]),
            error=errors[name],
            correct=errors[name] <= TOLERANCES[contestant.dtype],
            dtype=contestant.dtype,
            kernel=contestant.kernel,
        )
        for name, contestant in contestants.items()
    }
