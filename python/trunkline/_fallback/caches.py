"""Reading and writing a layer's caches by slot."""

import torch
from torch import Tensor


def is_first_columns(v: Tensor, k: Tensor) -> bool:
    # The tensors of lazy devices all have the address 0.
    starts_alike = v.data_ptr() == k.data_ptr() != 0
    return starts_alike and v.stride() == k.stride() and v.shape[-1:] <= k.shape[-1:]


def _places(cache: Tensor, slots: Tensor) -> tuple[Tensor, ...]:
    is_packed = cache.ndim == 3
    return (slots,) if is_packed else (slots // cache.shape[1], slots % cache.shape[1])


def gather(cache: Tensor, slots: Tensor) -> Tensor:
    """As float32 [kv_heads, slots, dim]. Whole pages would bring their unused slots along."""
    if cache.is_contiguous():
        rows = cache.flatten(0, -3).index_select(0, slots)  # several times as fast as indexing
    else:
        rows = cache[_places(cache, slots)]
    return rows.transpose(0, 1).to(torch.float32, memory_format=torch.contiguous_format)


def scatter(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    cache[_places(cache, slots)] = rows.to(cache.dtype)
