"""Exact attention over a paged KV cache that reads each shared page once."""

from trunkline._attention import Plan, append, merge, paged_attention, plan
from trunkline._core import GpuInfo, Info, PlanStats, __version__, info, set_isa, set_num_threads

__all__ = [
    "GpuInfo",
    "Info",
    "Plan",
    "PlanStats",
    "__version__",
    "append",
    "info",
    "merge",
    "paged_attention",
    "plan",
    "set_isa",
    "set_num_threads",
]
