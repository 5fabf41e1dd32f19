"""Exact attention over a paged KV cache that reads each shared page once."""

from trunkline._attention import attention, attention_backward, paged_attention
from trunkline._core import (
    CacheFullError,
    GpuInfo,
    Info,
    PlanStats,
    __version__,
    info,
    set_gpu_kernel,
    set_isa,
    set_num_threads,
)
from trunkline._operations import append, merge, rotate
from trunkline._paged_cache import PagedCache
from trunkline._plan import Plan, plan, workspace_bytes
from trunkline._routing import force_fallback
from trunkline._sequence_cache import SequenceCache

__all__ = [
    "CacheFullError",
    "GpuInfo",
    "Info",
    "PagedCache",
    "Plan",
    "PlanStats",
    "SequenceCache",
    "__version__",
    "append",
    "attention",
    "attention_backward",
    "force_fallback",
    "info",
    "merge",
    "paged_attention",
    "plan",
    "rotate",
    "set_gpu_kernel",
    "set_isa",
    "set_num_threads",
    "workspace_bytes",
]
