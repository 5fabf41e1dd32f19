"""FlashAttention-3's functions, with their signatures. Importing this imports PyTorch.

An LSE is float32 in natural log, (batch, heads, seqlen_q) or with offsets (heads, total_q). A query
that sees no key gives zeros and -inf. Gradients flow through the output and the LSE.
"""

from collections.abc import Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor

import trunkline as tl
from trunkline.compat._flash.attention import Options, attend
from trunkline.compat._flash.gradients import Results, forward_only
from trunkline.compat._flash.kvcache import NewTokens, attend_to_cache
from trunkline.compat._flash.slots import Cache

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over dense (batch, seqlen, heads, dim) tensors.

    Args:
        qv: (batch, seqlen_q, heads, v_dim). A score is then q.k + qv.v.
        q_descale, k_descale, v_descale: float32 (batch, kv_heads). Ignored unless FP8.
        num_splits: Up to 1, the planner's choice.
        deterministic: Whether the gradients have the same bits on every run.

    Returns:
        out, or with `return_attn_probs` (out, lse).
    """
    options = Options(
        softmax_scale,
        causal,
        window_size,
        softcap,
        return_attn_probs,
        attention_chunk=attention_chunk,
        descales=(q_descale, k_descale, v_descale),
        num_splits=_unless_default(num_splits),
        pack_gqa=pack_gqa,
        sm_margin=sm_margin,
        deterministic=deterministic,
    )
    return _returned(attend(q, k, v, qv, options), k)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for (batch, seqlen, 3, heads, dim), or for all the heads in one axis."""
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        q, k, v = qkv.unbind(2)
    elif qkv.ndim == 4 and num_heads_q in range(qkv.shape[2] - 2, 0, -2):
        q, (k, v) = qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q:].chunk(2, dim=2)
    else:
        raise ValueError(
            f"qkv has shape {list(qkv.shape)}, and num_heads_q is {num_heads_q}. Give (batch, "
            "seqlen, 3, heads, dim), or (batch, seqlen, num_heads_q + 2 kv_heads, dim)."
        )
    options = Options(
        softmax_scale,
        causal,
        window_size,
        softcap,
        return_attn_probs,
        attention_chunk=attention_chunk,
        descales=(q_descale, k_descale, v_descale),
        sm_margin=sm_margin,
        deterministic=deterministic,
    )
    return _returned(attend(q, k, v, None, options), k)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for packed (total, heads, dim) tensors.

    Args:
        cu_seqlens_q, cu_seqlens_k: (batch + 1), where each request starts.
        max_seqlen_q, max_seqlen_k: No effect.
        seqused_q, seqused_k: (batch), how many of a request's tokens are real.
    """
    options = Options(
        softmax_scale,
        causal,
        window_size,
        softcap,
        return_attn_probs,
        attention_chunk=attention_chunk,
        descales=(q_descale, k_descale, v_descale),
        num_splits=_unless_default(num_splits),
        pack_gqa=pack_gqa,
        sm_margin=sm_margin,
        deterministic=deterministic,
    )
    results = attend(
        q,
        k,
        v,
        qv,
        options,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
    )
    return _returned(results, k)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Attention over a dense or paged cache, reading the pages that requests share only once.

    Args:
        k, v: New tokens, which are first written into the caches at `cache_seqlens`.
        rotary_cos, rotary_sin: (positions, rotary_dim / 2). New key t is turned by position
            base + t, where base is `rotary_seqlens` or else `cache_seqlens`. So is query t if there
            is a mask; otherwise every query is turned by base.
        cache_seqlens: The lengths before the append, including `cache_leftpad`. None: all.
        cache_batch_idx: (batch), each request's row of the caches or of `page_table`.
        max_seqlen_q, scheduler_metadata: No effect.
        num_splits: 0 is the planner's choice. With 1, a query's bits do not depend on the batch.

    Returns:
        out, or with `return_softmax_lse` (out, lse, out_accum, lse_accum). The last two are empty.
    """
    options = Options(
        softmax_scale,
        causal,
        window_size,
        softcap,
        return_softmax_lse,
        attention_chunk=attention_chunk,
        descales=(q_descale, k_descale, v_descale),
        num_splits=num_splits,
        pack_gqa=pack_gqa,
        sm_margin=sm_margin,
    )
    cache = Cache(k_cache, v_cache, page_table, cache_batch_idx, cache_leftpad)
    new = NewTokens(
        k, v, rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens, cu_seqlens_k_new
    )
    results = attend_to_cache(q, qv, cu_seqlens_q, cache, cache_seqlens, new, options)
    if not return_softmax_lse:
        return results[0]
    out, lse = _returned(results, k_cache)
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """One int32 zero, which fits any buffer that an engine copies it to.

    A plan that shares pages depends on the page table, which this is not given. So each call plans.
    """
    return cache_seqlens.new_zeros(1, dtype=torch.int32)


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Combines attention over disjoint sets of keys into attention over their union.

    Args:
        out_partial: (splits, batch, seqlen, heads, dim).
        lse_partial: float32 (splits, batch, seqlen, heads). An empty part has -inf.

    Returns:
        out (batch, seqlen, heads, dim), and lse (batch, seqlen, heads) with stride 1 along seqlen.
    """
    shape = out_partial.shape
    if len(shape) != 5 or lse_partial.shape != shape[:4]:
        raise ValueError(
            f"out_partial and lse_partial have shapes {list(shape)} and {list(lse_partial.shape)}. "
            "Give (splits, batch, seqlen, heads, dim) and (splits, batch, seqlen, heads)."
        )
    if out is not None and out.shape != shape[1:]:
        raise ValueError(f"out has shape {list(out.shape)}. Give {list(shape[1:])}.")
    if out is not None and out_dtype not in (None, out.dtype):
        raise TypeError(f"out has dtype {out.dtype}, but out_dtype is {out_dtype}. Give the same.")
    result, lse = _merge(out_partial, lse_partial, out_dtype if out is None else out.dtype)
    return result if out is None else out.copy_(result), lse


@forward_only
def _merge(outs: Tensor, lses: Tensor, dtype: torch.dtype | None) -> Results:
    out = outs.new_empty(outs.shape[1:], dtype=dtype)
    _, lse = tl.merge(outs.flatten(1, 2), lses.flatten(1, 2), out=out.flatten(0, 1))
    return out, lse.view(lses.shape[1:]).mT.contiguous().mT


def _unless_default(num_splits: int) -> int:
    """Where 1 is the default it expresses no wish, and the planner balances the work better."""
    return 0 if num_splits == 1 else num_splits


def _returned(results: Results, k: Tensor) -> Any:
    out, lse = results
    if lse is None:
        return out
    # FlashAttention-3 launches nothing for an empty K, and fills in the other infinity.
    return out, lse if k.numel() else torch.full_like(lse, inf)
