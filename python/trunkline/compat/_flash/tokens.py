"""Tensors of tokens: (batch, seqlen, heads, dim), or (total, heads, dim) with offsets."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trunkline.compat._refusal import require_tensor


class Packing(NamedTuple):
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int

    def keywords(self) -> dict[str, Any]:
        return {"cu_seqlens_q": self.cu_seqlens_q, "cu_seqlens_k": self.cu_seqlens_k}


def can_read(tensor: Tensor) -> bool:
    """Whether looking at its values neither waits for a GPU nor breaks a trace."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def with_contiguous_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def count_requests(name: str, tokens: Tensor, offsets_name: str, offsets: Tensor | None) -> int:
    if offsets is not None:
        require_tensor(offsets_name, offsets)
    if tokens.ndim != (4 if offsets is None else 3):
        raise ValueError(
            f"{name} has shape {list(tokens.shape)}. Give (batch, seqlen, heads, dim), or "
            f"(total, heads, dim) together with {offsets_name}."
        )
    return tokens.shape[0] if offsets is None else offsets.numel() - 1


def count_tokens(tokens: Tensor, offsets: Tensor | None) -> Tensor | int:
    """Of each request."""
    return tokens.shape[1] if offsets is None else offsets.diff()


def locate(tokens: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's request and its index there, which is -1 for padding past the last offset."""
    first = torch.arange(tokens.shape[0], device=tokens.device)
    if offsets is None:
        shape = tokens.shape[:2]
        index = torch.arange(shape[1], device=tokens.device)
        return first[:, None].expand(shape), index.expand(shape)
    request = torch.searchsorted(offsets.contiguous(), first, right=True) - 1
    request = request.clamp(0, offsets.shape[0] - 2)
    return request, (first - offsets[request]).masked_fill(first >= offsets[-1], -1)
