"""Exact attention over a paged KV cache that reads each shared page once."""

from trunkline._attention import Plan, append, merge, paged_attention, plan, workspace_bytes
from trunkline._core import (
    GpuInfo,
    Info,
    PlanStats,
    __version__,
    info,
    set_gpu_kernel,
    set_isa,
    set_num_threads,
)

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
    "set_gpu_kernel",
    "set_isa",
    "set_num_threads",
    "workspace_bytes",
]
