"""FlashInfer's ways to describe a layer, and the options that trunkline has to refuse."""

from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from trunkline.compat._refusal import refuse_for

DataType: TypeAlias = str | torch.dtype
PagedCache: TypeAlias = Tensor | tuple[Tensor, Tensor]
Layer: TypeAlias = tuple[Tensor, Tensor, Tensor]
"""q, k_cache and v_cache as trunkline takes them."""

refuse = partial(refuse_for, "FlashInfer")


def read_dtype(name: str, data_type: DataType) -> torch.dtype:
    dtype = getattr(torch, data_type, None) if isinstance(data_type, str) else data_type
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name} is {data_type!r}. Give a torch.dtype or its name.")
    if dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn):
        raise NotImplementedError(
            f"{name} is {dtype}, but trunkline has no attention in that dtype. "
            "Use float16, bfloat16 or float8_e4m3fn."
        )
    return dtype


def check_layout(kv_layout: str) -> str:
    if kv_layout not in ("NHD", "HND"):
        raise ValueError(f"kv_layout is {kv_layout!r}. Give 'NHD' or 'HND'.")
    return kv_layout


@dataclass(frozen=True)
class LayerShape:
    """What `plan` was told of the arrays that `run` will get."""

    kv_layout: str
    num_qo_heads: int
    num_kv_heads: int
    head_dim: int
    page_size: int
    q_data_type: torch.dtype
    kv_data_type: torch.dtype

    def unpack(self, q: Tensor, paged_kv_cache: PagedCache) -> Layer:
        k_cache, v_cache = (self._token_major(cache) for cache in _split(paged_kv_cache))
        if (q.dtype, k_cache.dtype) != (self.q_data_type, self.kv_data_type):
            raise ValueError(
                f"q and paged_kv_cache have dtypes {q.dtype} and {k_cache.dtype}, but plan() had "
                f"{self.q_data_type} and {self.kv_data_type}. Pass it q_data_type and kv_data_type."
            )
        token, page = (self.num_qo_heads, self.head_dim), (self.page_size, self.num_kv_heads)
        if q.shape[1:] != token or k_cache.shape[1:3] != page:
            raise ValueError(
                f"q has shape {list(q.shape)}, and paged_kv_cache has (page_size, num_kv_heads) = "
                f"{tuple(k_cache.shape[1:3])} in layout {self.kv_layout}, but plan() had "
                f"(num_qo_heads, head_dim) = {token} and {page}. Correct plan() or kv_layout."
            )
        return q, k_cache, v_cache

    def _token_major(self, cache: Tensor) -> Tensor:
        if cache.ndim == 3:  # pages of one token may leave that dimension out
            return cache.unsqueeze(1)
        return cache.transpose(1, 2) if self.kv_layout == "HND" else cache


def _split(paged_kv_cache: PagedCache) -> tuple[Tensor, ...]:
    if not isinstance(paged_kv_cache, Tensor):
        return tuple(paged_kv_cache)
    if paged_kv_cache.ndim not in (4, 5) or paged_kv_cache.shape[1] != 2:
        raise ValueError(
            f"paged_kv_cache has shape {list(paged_kv_cache.shape)}. Give one tensor with K and V "
            "along dimension 1, or a tuple (k_cache, v_cache)."
        )
    return paged_kv_cache.unbind(1)
