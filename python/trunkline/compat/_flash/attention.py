"""FlashAttention's arguments as one call of trunkline."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

import trunkline as tl
from trunkline._training import MAX_HEAD_DIM, is_autocast
from trunkline.compat._flash.gradients import Results, forward_only
from trunkline.compat._flash.tokens import can_read, count_requests, with_contiguous_rows

DIM_MULTIPLE = 8
_MAX_ROPE_DIM = 64


class Options(NamedTuple):
    """Under FlashAttention's names."""

    softmax_scale: float | None
    causal: bool
    window_size: Sequence[int]
    softcap: float
    return_lse: bool
    attention_chunk: int = 0
    alibi_slopes: Tensor | None = None
    descales: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None)
    num_splits: int = 0
    pack_gqa: bool | None = None
    sm_margin: int = 0
    deterministic: bool = False

    def window(self) -> tuple[int, int]:
        left, right = self.window_size  # which may be a tensor on the host
        return max(int(left), -1), 0 if self.causal else max(int(right), -1)

    def scales(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor | None]:
        """FlashAttention ignores a descale unless its tensor is FP8."""
        pairs = zip(self.descales, (q, k, v), strict=True)
        return [scale if is_fp8(tensor) else None for scale, tensor in pairs]


class Pages(NamedTuple):
    block_table: Tensor | None
    seq_lens: Tensor | None


def is_fp8(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float8_e4m3fn


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    options: Options,
    pages: Pages | None = None,
    new: tuple[Tensor, Tensor] | None = None,
    **keywords: Any,
) -> Results:
    """The output, and if asked for the LSE as (batch, heads, seqlen) or (heads, total).

    With `pages`, k and v are caches, and `new` is appended to them. `keywords` are trunkline's.
    """
    has_backward = (
        pages is None
        and qv is None
        and not (is_fp8(q) or is_fp8(k))
        and all(dim <= MAX_HEAD_DIM for dim in k.shape[-1:] + v.shape[-1:])
        and not getattr(options.alibi_slopes, "requires_grad", False)
    )
    call = _attend if has_backward else _attend_forward_only
    arguments = q, k, v, qv, options, pages, new, keywords
    if not is_autocast(q):
        return call(*arguments)
    with torch.autocast(q.device.type, enabled=False):  # which FlashAttention ignores
        return call(*arguments)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    options: Options,
    pages: Pages | None,
    new: tuple[Tensor, Tensor] | None,
    keywords: dict[str, Any],
) -> Results:
    count_requests("q", q, "cu_seqlens_q", keywords.get("cu_seqlens_q"))
    keywords.update(_claim_padding(q, keywords.get("cu_seqlens_q"), keywords.get("seqused_q")))
    keywords.update(_translate(options, q, k, v, qv))
    v_dim = v.shape[-1]
    if qv is None and not v.is_cpu and v_dim > MAX_HEAD_DIM and q.shape[-1] <= _MAX_ROPE_DIM:
        qv = q.new_zeros(*q.shape[:-1], v_dim)
    _require_one_dim("q", q, "k", k)
    q, k, v = _aligned(q), _aligned(k), _aligned(v)

    if qv is not None:  # V is then a latent, and q and k are its rotary part
        keywords["q_rope"] = q
        keywords["k_rope" if pages is None else "k_rope_cache"] = k
        q, k = _aligned(qv), v
        if new is not None:
            keywords["k_rope"] = new[0]
            new = new[1], new[1]
    if new is not None:
        keywords["k"], keywords["v"] = new

    # Written in FlashAttention's layout where autograd allows, which saves a copy.
    lse = None
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    if options.return_lse and not needs_gradient:
        lse = q.new_empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=torch.float32)
        keywords["lse"] = lse.transpose(-1, -2)
    keywords["return_lse"] = options.return_lse
    if pages is None:
        results = tl.attention(q, k, v, deterministic=options.deterministic, **keywords)
    else:
        results = tl.paged_attention(q, k, v, pages.block_table, pages.seq_lens, **keywords)
    out = results[0] if options.return_lse else results
    if options.return_lse and needs_gradient:
        lse = results[1].mT.contiguous()
    return out if out.shape[-1] == v_dim else out[..., :v_dim], lse


_attend_forward_only = forward_only(_attend)


def _translate(
    options: Options, q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None
) -> dict[str, Any]:
    scale = options.softmax_scale
    if qv is not None:
        _require_one_dim("qv", qv, "v", v)
    if scale is None:
        scale = max(q.shape[-1] + (0 if qv is None else qv.shape[-1]), 1) ** -0.5
    q_scale, k_scale, v_scale = options.scales(q, k, v)
    return {
        "scale": scale,
        "causal": options.causal,
        "window": options.window(),
        "attention_chunk": max(options.attention_chunk, 0),
        "softcap": max(options.softcap, 0.0),
        "alibi_slopes": options.alibi_slopes,
        "q_scale": q_scale,
        "k_scale": k_scale,
        "v_scale": v_scale,
        # Engines ask for one split to get bits that do not depend on the batch. Here shared
        # prefixes would still cut a row.
        "batch_invariant": options.num_splits == 1,
        "num_splits": options.num_splits if options.num_splits > 1 else 0,
        "pack_gqa": options.pack_gqa,
        "sm_margin": options.sm_margin,
    }


def _require_one_dim(name: str, queries: Tensor, other_name: str, other: Tensor) -> None:
    """Padding would hide a small difference from trunkline's own checks."""
    if queries.shape[-1] != other.shape[-1]:
        raise ValueError(
            f"{name} has head dim {queries.shape[-1]}, but {other_name} has {other.shape[-1]}. "
            "Give them the same."
        )


def _aligned(tensor: Tensor) -> Tensor:
    """A copy wherever FlashAttention makes one too."""
    missing = -tensor.shape[-1] % DIM_MULTIPLE
    return with_contiguous_rows(pad(tensor, (0, missing)) if missing else tensor)


def _claim_padding(q: Tensor, offsets: Tensor | None, used: Tensor | None) -> dict[str, Tensor]:
    """Rows of q past the last offset become unused rows of the last request. A GPU skips them."""
    if offsets is None or not can_read(offsets) or offsets.ndim != 1 or len(offsets) < 2:
        return {}
    if int(offsets[-1]) >= len(q):
        return {}
    extended = offsets.clone()
    extended[-1] = len(q)
    return {"cu_seqlens_q": extended, "seqused_q": offsets.diff() if used is None else used}
