"""`flash_attn_with_kvcache`: an append, a rotary embedding and attention."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import trunkline as tl
from trunkline.compat._flash.attention import DIM_MULTIPLE, Options, Pages, call_trunkline, is_fp8
from trunkline.compat._flash.gradients import Results, forward_only
from trunkline.compat._flash.slots import Cache, find_slots, undone_on_error
from trunkline.compat._flash.tokens import (
    can_read,
    count_requests,
    count_tokens,
    locate,
    with_contiguous_rows,
)
from trunkline.compat._refusal import require_tensor


class NewTokens(NamedTuple):
    k: Tensor | None
    v: Tensor | None
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    rotary_interleaved: bool
    rotary_seqlens: Tensor | None = None
    cu_seqlens: Tensor | None = None

    def rotary(self) -> dict[str, Any]:
        """As trunkline's keywords, less the positions."""
        if self.rotary_cos is None or self.rotary_sin is None:
            return {}
        cos, sin = [
            table.bfloat16() if is_fp8(table) else with_contiguous_rows(table)
            for table in (self.rotary_cos, self.rotary_sin)
        ]
        return {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": self.rotary_interleaved}


@forward_only
def attend_to_cache(
    q: Tensor,
    qv: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cache: Cache,
    lengths: Tensor | int | None,
    new: NewTokens,
    options: Options,
) -> Results:
    """As `attend`. `lengths` are those before the append."""
    batch = count_requests("q", q, "cu_seqlens_q", cu_seqlens_q)
    if lengths is None and cache.table is not None and new.k is None:
        lengths = cache.room()
    if isinstance(lengths, (int, np.integer, torch.SymInt)):
        lengths = torch.full((batch,), lengths, dtype=torch.int32, device=cache.k.device)
    _check_cache(cache, lengths, batch)
    _check_new_tokens(new, cache, lengths, batch)

    keywords: dict[str, Any] = {"cu_seqlens_q": cu_seqlens_q}
    if cache.leftpad is not None or cache.batch_idx is not None:
        keywords |= {"left_pad": cache.leftpad, "batch_index": cache.batch_idx}
    if new.k is None or new.v is None or lengths is None:
        pages = Pages(cache.table, lengths)
        return call_trunkline(q, cache.k, cache.v, qv, options, pages, keywords)

    k, v = with_contiguous_rows(new.k), with_contiguous_rows(new.v)
    grown = Pages(cache.table, lengths + count_tokens(k, new.cu_seqlens))
    rotary = new.rotary()
    bases = lengths if new.rotary_seqlens is None else new.rotary_seqlens
    # Without a mask, FlashAttention turns all the queries of a request by its first position.
    queries_advance = options.window() != (-1, -1) or options.attention_chunk > 0

    if (
        (k.shape[:-2] == q.shape[:-2] and new.cu_seqlens is cu_seqlens_q)
        and (not rotary or queries_advance or (q.ndim == 4 and q.shape[1] == 1))
        and _is_read_in_place(k, v)
    ):
        # trunkline's own positions count from the end of the padding.
        if rotary and (cache.leftpad is not None or new.rotary_seqlens is not None):
            rotary["positions"] = _positions(bases, *locate(q, cu_seqlens_q))
        keywords.update(rotary, k=k, v=v)
        return call_trunkline(q, cache.k, cache.v, qv, options, grown, keywords)

    request, index = locate(k, new.cu_seqlens)
    slots = find_slots(cache, lengths, request, index)
    if rotary:
        q_request, q_index = locate(q, cu_seqlens_q)
        positions = _positions(bases, q_request, q_index) if queries_advance else bases[q_request]
        q = tl.rotate(with_contiguous_rows(q), positions=positions, **rotary)
        rotary["positions"] = _positions(bases, request, index).flatten()

    with undone_on_error(cache, slots) if can_read(slots) else nullcontext():
        tl.append(k.flatten(0, -3), v.flatten(0, -3), cache.k, cache.v, slots, **rotary)
        return call_trunkline(q, cache.k, cache.v, qv, options, grown, keywords)


def _positions(bases: Tensor, request: Tensor, index: Tensor) -> Tensor:
    return (bases[request] + index).masked_fill(index < 0, 0)


def _is_read_in_place(k: Tensor, v: Tensor) -> bool:
    """An append within attention cannot reach a cache of which attention reads a padded copy."""
    return k.shape[-1] % DIM_MULTIPLE == v.shape[-1] % DIM_MULTIPLE == 0


# These check what indexing, copying and arithmetic would hide from trunkline's own checks.


def _require_indices(name: str, indices: Tensor | None, entries: int, cache: Cache) -> None:
    if indices is None:
        return
    require_tensor(name, indices)
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has dtype {indices.dtype}. Convert it to int32.")
    if indices.shape != (entries,) or indices.device != cache.k.device:
        raise ValueError(
            f"{name} has shape {list(indices.shape)} on {indices.device}. For q's requests, give "
            f"[{entries}] on {cache.k.device}."
        )


def _check_cache(cache: Cache, lengths: Tensor | None, batch: int) -> None:
    wanted = cache.k.shape
    for name, tensor in (("k_cache", cache.k), ("v_cache", cache.v)):
        shape = tensor.shape
        if (
            len(shape) != 4
            or tensor.stride(3) != 1
            or shape[0] != wanted[0]
            or shape[1] != wanted[1]
        ):
            raise ValueError(
                f"{name} has shape {list(tensor.shape)} and strides {list(tensor.stride())}. Give "
                "both caches the same (batch or pages, tokens, heads) and contiguous rows."
            )
    if cache.table is not None and cache.table.ndim != 2:
        raise ValueError(
            f"The page table has shape {list(cache.table.shape)}. Give (batch, max_pages)."
        )
    _require_indices("cache_seqlens", lengths, batch, cache)
    _require_indices("cache_batch_idx", cache.batch_idx, batch, cache)


def _check_new_tokens(new: NewTokens, cache: Cache, lengths: Tensor | None, batch: int) -> None:
    if new.k is new.v is new.rotary_cos is new.rotary_sin is None:
        return
    for name, given, other_name, other in (
        ("k", new.k, "v", new.v),
        ("v", new.v, "k", new.k),
        ("k", new.k, "cache_seqlens", lengths),
        ("rotary_cos", new.rotary_cos, "rotary_sin", new.rotary_sin),
        ("rotary_sin", new.rotary_sin, "rotary_cos", new.rotary_cos),
        ("rotary_cos", new.rotary_cos, "k", new.k),
    ):
        if given is not None and other is None:
            raise ValueError(f"{name} is given without {other_name}. Pass both.")
    if new.k is None or new.v is None or lengths is None:
        return
    if batch > 0 and can_read(lengths) and (least := int(lengths.min())) < 0:
        raise ValueError(f"cache_seqlens holds {least}. Give the lengths before the append.")
    _require_indices("rotary_seqlens", new.rotary_seqlens, batch, cache)
    _require_indices("cu_seqlens_k_new", new.cu_seqlens, batch + 1, cache)
    requests = count_requests("k", new.k, "cu_seqlens_k_new", new.cu_seqlens)
    if requests != batch or new.v.shape[:-1] != new.k.shape[:-1]:
        raise ValueError(
            f"k and v have shapes {list(new.k.shape)} and {list(new.v.shape)}. Give both the same "
            f"tokens and heads, for q's {batch} requests."
        )
    if new.k.dtype != cache.k.dtype:
        raise TypeError(
            f"k has dtype {new.k.dtype}, but k_cache has {cache.k.dtype}. Convert k and v to that."
        )
    offsets = new.cu_seqlens
    if offsets is not None and can_read(offsets):
        entries = offsets.tolist()
        if entries[0] != 0 or entries != sorted(entries) or entries[-1] > len(new.k):
            raise ValueError(
                f"cu_seqlens_k_new is {offsets}. Give offsets that rise from 0 to at most k's "
                f"{len(new.k)} tokens."
            )
