"""FlashAttention-2's functions, with their signatures. Importing this imports PyTorch.

An LSE is float32 in natural log, (batch, heads, seqlen_q) or with offsets (heads, total_q). A query
that sees no key gives zeros and +inf. Gradients flow through the output and the LSE.
"""

from collections.abc import Sequence
from math import inf, nan
from typing import Any

from torch import Tensor

from trunkline.compat._flash.attention import Options, Pages, attend
from trunkline.compat._flash.dropout import dropout_keywords, signed_weights
from trunkline.compat._flash.kvcache import NewTokens, attend_to_cache
from trunkline.compat._flash.slots import Cache
from trunkline.compat._flash.tokens import Packing, count_tokens, locate
from trunkline.compat._refusal import refuse_for

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over dense (batch, seqlen, heads, dim) tensors.

    Args:
        dropout_p: Seeded from PyTorch's generator for q's device.
        alibi_slopes: float32 (heads) or (batch, heads).
        deterministic: Whether the gradients have the same bits on every run.

    Returns:
        out, or with `return_attn_probs` (out, lse, S_dmask). Without dropout, the last is empty.
        With it, that holds the softmax, negated where a weight was dropped.
    """
    options = Options(
        softmax_scale, causal, window_size, softcap, return_attn_probs, alibi_slopes, deterministic
    )
    return _dense(q, k, v, options, dropout_p)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for kv of (batch, seqlen, 2, heads, dim)."""
    options = Options(
        softmax_scale, causal, window_size, softcap, return_attn_probs, alibi_slopes, deterministic
    )
    k, v = _unpack("kv", kv, 2)
    return _dense(q, k, v, options, dropout_p)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for qkv of (batch, seqlen, 3, heads, dim)."""
    options = Options(
        softmax_scale, causal, window_size, softcap, return_attn_probs, alibi_slopes, deterministic
    )
    q, k, v = _unpack("qkv", qkv, 3)
    return _dense(q, k, v, options, dropout_p)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` for packed (total, heads, dim) tensors.

    Args:
        cu_seqlens_q, cu_seqlens_k: (batch + 1), where each request starts.
        block_table: (batch, max_pages). With it, k and v are (pages, page_size, heads, dim), and
            the pages that requests share are read only once. There is then no dropout or backward.
    """
    options = Options(
        softmax_scale, causal, window_size, softcap, return_attn_probs, alibi_slopes, deterministic
    )
    packing = Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _varlen(q, k, v, packing, options, dropout_p, block_table)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for kv of (total, 2, heads, dim)."""
    options = Options(
        softmax_scale, causal, window_size, softcap, return_attn_probs, alibi_slopes, deterministic
    )
    k, v = _unpack("kv", kv, 2)
    packing = Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _varlen(q, k, v, packing, options, dropout_p)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for qkv of (total, 3, heads, dim)."""
    options = Options(
        softmax_scale, causal, window_size, softcap, return_attn_probs, alibi_slopes, deterministic
    )
    q, k, v = _unpack("qkv", qkv, 3)
    packing = Packing(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return _varlen(q, k, v, packing, options, dropout_p)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Attention over a dense or paged cache, reading the pages that requests share only once.

    The arguments mean what they do in `flash_attn_3.flash_attn_with_kvcache`. Dense caches may also
    have more rows than q has requests, which then use the first.

    Returns:
        out, or with `return_softmax_lse` (out, lse).
    """
    options = Options(
        softmax_scale,
        causal,
        window_size,
        softcap,
        return_softmax_lse,
        alibi_slopes,
        num_splits=num_splits,
    )
    if block_table is None and cache_batch_idx is None and len(k_cache) == len(v_cache) > len(q):
        k_cache, v_cache = k_cache[: len(q)], v_cache[: len(q)]
    cache = Cache(k_cache, v_cache, block_table, cache_batch_idx, cache_leftpad)
    new = NewTokens(k, v, rotary_cos, rotary_sin, rotary_interleaved)
    out, lse = attend_to_cache(q, None, None, cache, cache_seqlens, new, options)
    if lse is None:
        return out
    if alibi_slopes is not None:
        keys = cache.room() if cache_seqlens is None else cache_seqlens
        keys = keys + (0 if k is None else k.shape[1])
        keys = keys - (0 if cache_leftpad is None else cache_leftpad)
        lse = _with_alibi_shift(lse, q, None, keys, cache.room(), options)
    return out, _mark_empty_rows(lse)


def _unpack(name: str, packed: Tensor, parts: int) -> tuple[Tensor, ...]:
    if packed.ndim < 4 or packed.shape[-3] != parts:
        raise ValueError(f"{name} has shape {list(packed.shape)}. Give (..., {parts}, heads, dim).")
    return packed.unbind(-3)


def _dense(q: Tensor, k: Tensor, v: Tensor, options: Options, dropout_p: float) -> Any:
    dropout = dropout_keywords(dropout_p, q)
    out, lse = attend(q, k, v, None, options, **dropout)
    if lse is None:
        return out
    lse = _with_alibi_shift(lse, q, None, k.shape[1], k.shape[1], options)
    return out, _mark_empty_rows(lse), signed_weights(q, k, None, options, dropout)


def _varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing,
    options: Options,
    dropout_p: float,
    block_table: Tensor | None = None,
) -> Any:
    cu_seqlens_q, cu_seqlens_k, _, max_seqlen_k = packing
    if block_table is None:
        dropout = dropout_keywords(dropout_p, q)
        out, lse = attend(q, k, v, None, options, **packing.keywords(), **dropout)
    else:
        refuse_for("FlashAttention", "dropout_p", dropout_p, "dropout with a block_table", 0.0)
        dropout, pages = {}, Pages(block_table, cu_seqlens_k.diff())
        out, lse = attend(q, k, v, None, options, pages, cu_seqlens_q=cu_seqlens_q)
    if lse is None:
        return out
    lse = _with_alibi_shift(lse, q, cu_seqlens_q, cu_seqlens_k.diff(), max_seqlen_k, options)
    return out, _mark_empty_rows(lse), signed_weights(q, k, packing, options, dropout)


def _mark_empty_rows(lse: Tensor) -> Tensor:
    return lse.nan_to_num(nan=nan, posinf=inf, neginf=inf)


def _with_alibi_shift(
    lse: Tensor,
    q: Tensor,
    cu_seqlens_q: Tensor | None,
    keys: Tensor | int,
    max_keys: int,
    options: Options,
) -> Tensor:
    """FlashAttention-2's causal kernel adds slope * j to key j's score, not slope * (j - position).

    `keys` counts those of each request.
    """
    left, right = options.window()
    slopes = options.alibi_slopes
    if slopes is not None and right == 0 and not 0 <= left < max_keys:
        request, index = locate(q, cu_seqlens_q)
        first = keys - count_tokens(q, cu_seqlens_q)
        position = index + (first[request] if isinstance(first, Tensor) else first)
        if slopes.ndim == 2 and slopes.shape[0] > 1:
            slopes = slopes[request]
        lse = (lse + (slopes * position[..., None]).mT).contiguous()
    return lse
