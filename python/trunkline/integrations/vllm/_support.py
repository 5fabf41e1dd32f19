"""What both back ends can run, told through vLLM's capability hooks."""

from typing import Any, ClassVar

import torch
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend

import trunkline as tl

FP8_CACHES = ("fp8", "fp8_e4m3")


class CommonBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FP8_CACHES]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability is None or capability.major >= 8

    @classmethod
    def supports_combination(
        cls,
        head_size: int,
        dtype: torch.dtype,
        kv_cache_dtype: str | None,
        block_size: int | None,
        use_mla: bool,
        has_sink: bool,
        use_sparse: bool,
        use_mm_prefix: bool,
        device_capability: Any,
    ) -> str | None:
        """The reason for a refusal, or None. There is no `device_capability` on the CPU."""
        if use_mla != cls.is_mla():
            return f"this model needs {'TRUNKLINE_MLA' if use_mla else 'TRUNKLINE'}"
        if kv_cache_dtype in ("float16", "bfloat16") and dtype not in (
            getattr(torch, kv_cache_dtype),
            torch.float32,
        ):
            return f"a {kv_cache_dtype} cache needs a model of that dtype, not {dtype}"
        if device_capability is None:
            return None
        if dtype == torch.float32:
            return "float32 runs only on the CPU"
        if head_size > 256 and not use_mla:
            return f"head size {head_size} is over 256, which runs only on the CPU"
        if kv_cache_dtype in FP8_CACHES and head_size % 16:
            return f"an FP8 cache on a GPU needs a head size in multiples of 16, not {head_size}"
        if not (current_platform.is_cuda() and any(gpu.supported for gpu in tl.info().gpus)):
            return "trunkline has no kernels for this GPU (see `trunkline info`)"
        return None


def typed(kv_cache: torch.Tensor) -> torch.Tensor:
    """vLLM allocates an FP8 cache as bytes."""
    return kv_cache.view(torch.float8_e4m3fn) if kv_cache.dtype == torch.uint8 else kv_cache
