"""What the host pays: for a plan once per step, and for a call once per layer."""

from dataclasses import dataclass
from functools import partial

import numpy as np

import trunkline as tl
from trunkline.bench.case import DTYPES
from trunkline.bench.devices import BenchDevice, Call, clock
from trunkline.bench.forest import PAGE_TOKENS, Forest, Paging
from trunkline.bench.workloads import Heads, requests_of

BATCHES = {
    "256 requests of 8k, nothing shared": [[256, 8192]],
    "256 requests of 8k, 7k shared": [[1, 4096], [16, 3072], [16, 1024]],
    "2,560 requests of 8k, nothing shared": [[2560, 8192]],
    "2,560 requests of 8k, 7k shared": [[1, 4096], [160, 3072], [16, 1024]],
}


@dataclass(frozen=True)
class HostCost:
    call: str
    batch: str
    seconds: float


def planning_seconds(plan: tl.Plan, paging: Paging) -> float:
    return clock([partial(plan.update, paging.block_table, paging.seq_lens)] * 21)[0]


def _and_drop(create: Call) -> None:
    """As a serving loop does. The next plan then reuses this one's memory."""
    create()


def host_costs(device: BenchDevice, dtype: str) -> list[HostCost]:
    heads, element = Heads(), DTYPES[dtype]
    page = np.zeros((PAGE_TOKENS, heads.kv_heads, heads.qk_dim), element)
    costs = []
    for batch, tree in BATCHES.items():
        forest = Forest(requests_of([tree]))
        paging = forest.shuffled_paging()
        # Planning reads only shapes, so a cache of many gigabytes need not exist.
        q = device.repeat(np.zeros((heads.q_heads, heads.qk_dim), element), forest.requests)
        cache = device.repeat(page, forest.pages)
        inputs = (q, cache, cache, paging.block_table, paging.seq_lens)
        create = partial(tl.plan, *inputs)
        costs.append(HostCost("tl.plan, in fresh memory", batch, clock([create] * 7)[0]))
        costs.append(HostCost("tl.plan", batch, clock([partial(_and_drop, create)] * 21)[0]))
        costs.append(HostCost("plan.update", batch, planning_seconds(create(), paging)))

    # With next to nothing to compute, the time of a call bounds its overhead.
    q, out = device.put(np.zeros((1, 1, 64), element), 2)
    k, v = device.put(np.zeros((1, PAGE_TOKENS, 1, 64), element), 2)
    plan = tl.plan(q, k, v, np.zeros((1, 1), np.int32), np.ones(1, np.int32))
    seconds, _ = clock([partial(plan.run, q, k, v, out=out)] * 501)
    return [*costs, HostCost("plan.run", "1 request of 1 token, with out=", seconds)]
