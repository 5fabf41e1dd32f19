"""FlashMLA's dense decoding, with its signatures. Importing this imports PyTorch.

Every call plans anew. FlashMLA lets callers keep their metadata while the block table changes, and
a plan that shares pages depends on that table. Nothing tells the host that a table on the GPU has
changed: a kernel's writes, a graph's replay and inference mode all leave its version as it was.
"""

from dataclasses import dataclass
from math import inf, nan

import torch
from torch import Tensor

import trunkline as tl
from trunkline.compat._refusal import refuse_for, require_tensor

__all__ = ["FlashMLASchedMeta", "flash_mla_with_kvcache", "get_mla_metadata"]

_METADATA_COLUMNS = 8  # as in FlashMLA, since engines copy the metadata into buffers that wide


@dataclass
class FlashMLASchedMeta:
    """Has FlashMLA's fields, for callers that set them. No call reads or fills them."""

    have_initialized: bool = False
    config: object = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(
    cache_seqlens: object = None, *args: object, **kwargs: object
) -> tuple[FlashMLASchedMeta, None] | tuple[Tensor, Tensor]:
    """The pair to pass to `flash_mla_with_kvcache`. It holds no schedule, so it is never stale.

    Returns:
        (FlashMLASchedMeta(), None). Given a tensor of lengths, as in FlashMLA's older form, int32
        zeros in that form's shapes: (1, 8) and (batch + 1).
    """
    if not isinstance(cache_seqlens, Tensor):
        return FlashMLASchedMeta(), None
    metadata = cache_seqlens.new_zeros(1, _METADATA_COLUMNS, dtype=torch.int32)
    return metadata, metadata.new_zeros(cache_seqlens.numel() + 1)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | Tensor,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention over a latent cache, reading the pages that requests share only once.

    Args:
        q: (batch, seq_len_q, num_heads_q, head_dim).
        k_cache: (num_blocks, page_block_size, num_heads_k, head_dim).
        block_table: (batch, max_blocks).
        cache_seqlens: (batch), including the query tokens.
        head_dim_v: V is this many of the first columns of `k_cache`.
        tile_scheduler_metadata, num_splits: What `get_mla_metadata` returned.
        softmax_scale: None: 1 / sqrt(head_dim).
        causal: Whether a query is kept from seeing later tokens.

    Returns:
        out (batch, seq_len_q, num_heads_q, head_dim_v) and lse (batch, num_heads_q, seq_len_q),
        float32 in natural log. A query that sees no key gives zeros and +inf.

    Raises:
        NotImplementedError: For any of the later arguments, which are for sparse attention and
            its packed FP8 cache.
    """
    refuse_for("FlashMLA", "is_fp8_kvcache", is_fp8_kvcache, "cache in its packed FP8 form", False)
    sparse = {
        "indices": indices,
        "attn_sink": attn_sink,
        "extra_k_cache": extra_k_cache,
        "extra_indices_in_kvcache": extra_indices_in_kvcache,
        "topk_length": topk_length,
        "extra_topk_length": extra_topk_length,
    }
    for name, value in sparse.items():
        refuse_for("FlashMLA", name, value, "sparse attention, which that is for")
    _check_metadata(tile_scheduler_metadata, num_splits)
    _check_arrays(q, k_cache, block_table, cache_seqlens, head_dim_v)

    batch, tokens, heads, _ = q.shape
    lse = q.new_empty((batch, heads, tokens), dtype=torch.float32)
    out, _ = tl.paged_attention(
        q,
        k_cache,
        k_cache[..., :head_dim_v],
        block_table,
        cache_seqlens,
        scale=softmax_scale,
        causal=causal,
        lse=lse.mT,
    )
    return out, lse.nan_to_num_(nan=nan, posinf=inf, neginf=inf)


def _check_metadata(metadata: object, num_splits: object) -> None:
    """Though unused, they are positional: a scale in their place must not be dropped silently."""
    if not isinstance(metadata, (FlashMLASchedMeta, Tensor)):  # PyTorch 2.6 cannot trace a `|`
        raise TypeError(
            f"tile_scheduler_metadata is {metadata!r}. Pass the first result of get_mla_metadata."
        )
    if num_splits is not None and not isinstance(num_splits, Tensor):
        raise TypeError(
            f"num_splits is {num_splits!r}. Pass the second result of get_mla_metadata."
        )


def _check_arrays(
    q: Tensor, k_cache: Tensor, table: Tensor | None, lengths: Tensor | None, head_dim_v: int
) -> None:
    """What trunkline would take for another form of call, or report under another name."""
    if q.ndim != 4:
        raise ValueError(
            f"q has shape {list(q.shape)}. Give (batch, seq_len_q, num_heads_q, head_dim)."
        )
    if table is None:
        raise TypeError("block_table is None. Give (batch, max_blocks).")
    if lengths is not None:
        require_tensor("cache_seqlens", lengths)
    if lengths is None or lengths.shape != q.shape[:1]:
        found = "is None" if lengths is None else f"has shape {list(lengths.shape)}"
        raise ValueError(f"cache_seqlens {found}. Give a length for each of q's {len(q)} requests.")
    if not 0 < head_dim_v <= k_cache.shape[-1]:
        raise ValueError(
            f"head_dim_v is {head_dim_v}, but k_cache has head dim {k_cache.shape[-1]}. "
            "Give the number of its first columns that are V."
        )
