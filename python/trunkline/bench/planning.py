"""What is paid beside attention: for a plan once per step, and for a call once per layer."""

import statistics
from dataclasses import dataclass
from functools import partial

import numpy as np

import trunkline as tl
from trunkline.bench.arrays import Array
from trunkline.bench.devices import BenchDevice, Call, Device, clock
from trunkline.bench.forest import PAGE_TOKENS, Forest
from trunkline.bench.values import DTYPES
from trunkline.bench.workloads import Heads, requests_of

BATCHES = {
    "256 requests of 8k, nothing shared": [[256, 8192]],
    "256 requests of 8k, 7k shared": [[1, 4096], [16, 3072], [16, 1024]],
    "1,024 requests of 32k, nothing shared": [[1024, 32768]],
    "1,024 requests of 32k, 28k shared": [[1, 16384], [64, 12288], [16, 4096]],
    "2,560 requests of 8k, nothing shared": [[2560, 8192]],
    "2,560 requests of 8k, 7k shared": [[1, 4096], [160, 3072], [16, 1024]],
}
REPLAYED_UPDATE = "plan.update, replayed on the GPU"


@dataclass(frozen=True)
class Cost:
    call: str
    batch: str
    seconds: float


def planning_seconds(
    plan: tl.Plan, batch: tuple[Array, Array], device: Device, cu_seqlens_q: Array = None
) -> float:
    sweep = device.sweep([partial(plan.update, *batch, cu_seqlens_q=cu_seqlens_q)] * 7)
    seconds = statistics.median(sweep()[0] for _ in range(3))
    plan.check()
    return seconds


def _and_drop(create: Call) -> None:
    """As a serving loop does. The next plan then reuses this one's memory."""
    create()


def planning_costs(
    device: BenchDevice, dtype: str, page_tokens: int, batch_invariant: bool
) -> list[Cost]:
    heads, element = Heads(), DTYPES[dtype]
    page = np.zeros((page_tokens, heads.kv_heads, heads.qk_dim), element)
    costs = []
    for name, tree in BATCHES.items():
        forest = Forest(requests_of([tree]), page_tokens)
        paging = forest.shuffled_paging()
        batch = device.arrays.adopt(paging.block_table), device.arrays.adopt(paging.seq_lens)
        # Planning reads only shapes, so a cache of many gigabytes need not exist.
        q = device.repeat(np.zeros((heads.q_heads, heads.qk_dim), element), forest.requests)
        cache = device.repeat(page, forest.pages)
        create = partial(tl.plan, q, cache, cache, *batch, batch_invariant=batch_invariant)
        if device.name == "cpu":  # a GPU would have to hold seven workspaces
            costs.append(Cost("tl.plan, in fresh memory", name, clock([create] * 7)[0]))
        costs.append(Cost("tl.plan", name, clock([partial(_and_drop, create)] * 21)[0]))
        plan = create()
        costs.append(Cost("plan.update", name, clock([partial(plan.update, *batch)] * 21)[0]))
        if device.name != "cpu":
            costs.append(Cost(REPLAYED_UPDATE, name, planning_seconds(plan, batch, device)))

    # With next to nothing to compute, the time of a call bounds its overhead.
    q, out = device.put(np.zeros((1, 1, 64), element), 2)
    k, v = device.put(np.zeros((1, PAGE_TOKENS, 1, 64), element), 2)
    plan = tl.plan(q, k, v, np.zeros((1, 1), np.int32), np.ones(1, np.int32))
    seconds, _ = clock([partial(plan.run, q, k, v, out=out)] * 501)
    return [*costs, Cost("plan.run", "1 request of 1 token, with out=", seconds)]
