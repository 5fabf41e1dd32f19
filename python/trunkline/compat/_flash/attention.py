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
    alibi_slopes: Tensor | None = None
    deterministic: bool = False
    attention_chunk: int = 0
    descales: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None)
    num_splits: int = 0
    pack_gqa: bool | None = None
    sm_margin: int = 0

    def window(self) -> tuple[int, int]:
        left, right = self.window_size  # which may be a tensor on the host
        return max(int(left), -1), 0 if self.causal else max(int(right), -1)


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
    **keywords: Any,
) -> Results:
    """The output, and if asked for the LSE as (batch, heads, seqlen) or (heads, total).

    With `pages`, k and v are caches. `keywords` are trunkline's.
    """
    count_requests("q", q, "cu_seqlens_q", keywords.get("cu_seqlens_q"))
    has_backward = (
        pages is None
        and qv is None
        and not (is_fp8(q) or is_fp8(k))
        and k.ndim == v.ndim > 0
        and max(k.shape[-1], v.shape[-1]) <= MAX_HEAD_DIM
        and not getattr(options.alibi_slopes, "requires_grad", False)
    )
    call = _without_autocast if has_backward else _forward_only
    return call(q, k, v, qv, options, pages, keywords)


def _without_autocast(q: Tensor, *arguments: Any) -> Results:
    if not is_autocast(q):
        return call_trunkline(q, *arguments)
    with torch.autocast(q.device.type, enabled=False):  # which FlashAttention ignores
        return call_trunkline(q, *arguments)


_forward_only = forward_only(_without_autocast)


def call_trunkline(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    options: Options,
    pages: Pages | None,
    keywords: dict[str, Any],
) -> Results:
    """`attend` without its care for gradients. `keywords` may hold the k and v to append."""
    _claim_padding(q, keywords)
    _translate(options, q, k, keywords)
    qk_dim, v_dim = q.shape[-1], v.shape[-1]
    _require_one_dim("q", qk_dim, "k", k.shape[-1])
    if qv is not None:
        _require_one_dim("qv", qv.shape[-1], "v", v_dim)
    if options.softmax_scale is None:
        keywords["scale"] = max(qk_dim + (0 if qv is None else v_dim), 1) ** -0.5
    if qv is None and v_dim > MAX_HEAD_DIM and not v.is_cpu and qk_dim <= _MAX_ROPE_DIM:
        qv = q.new_zeros(*q.shape[:-1], v_dim)
    q, k, v = _aligned(q, qk_dim), _aligned(k, qk_dim), _aligned(v, v_dim)

    if qv is not None:  # V is then a latent, and q and k are its rotary part
        keywords["q_rope"] = q
        keywords["k_rope" if pages is None else "k_rope_cache"] = k
        q, k = _aligned(qv, v_dim), v
        if "k" in keywords:
            keywords["k_rope"], keywords["k"] = keywords["k"], keywords["v"]

    lse = None
    if options.return_lse:
        keywords["return_lse"] = True
        # Written in FlashAttention's layout where autograd allows, which saves a copy.
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))):
            *batch, tokens, heads, _ = q.shape
            lse = q.new_empty((*batch, heads, tokens), dtype=torch.float32)
            keywords["lse"] = lse.mT
    if pages is None:
        out = tl.attention(q, k, v, deterministic=options.deterministic, **keywords)
    else:
        out = tl.paged_attention(q, k, v, *pages, **keywords)
    if options.return_lse:
        out, lse = out[0], out[1].mT.contiguous() if lse is None else lse
    return out[..., :v_dim] if v_dim % DIM_MULTIPLE else out, lse


def _translate(options: Options, q: Tensor, k: Tensor, keywords: dict[str, Any]) -> None:
    """Leaves out the rarer defaults, since each keyword adds to the cost of a call."""
    keywords["scale"] = options.softmax_scale
    keywords["causal"] = options.causal
    keywords["window"] = options.window()
    if options.attention_chunk > 0:
        keywords["attention_chunk"] = options.attention_chunk
    if not options.softcap <= 0:  # so that trunkline refuses a NaN
        keywords["softcap"] = options.softcap
    if options.alibi_slopes is not None:
        keywords["alibi_slopes"] = options.alibi_slopes
    if is_fp8(k):  # FlashAttention ignores a descale unless its tensor is FP8
        q_scale, keywords["k_scale"], keywords["v_scale"] = options.descales
        keywords["q_scale"] = q_scale if is_fp8(q) else None
    if options.num_splits == 1:
        # Engines ask for one split to get bits that do not depend on the batch. Here shared
        # prefixes would still cut a row.
        keywords["batch_invariant"] = True
    elif options.num_splits > 1:
        keywords["num_splits"] = options.num_splits
    if options.pack_gqa is not None or options.sm_margin:
        keywords["pack_gqa"], keywords["sm_margin"] = options.pack_gqa, options.sm_margin


def _require_one_dim(name: str, dim: int, other_name: str, other_dim: int) -> None:
    """Padding would hide a small difference from trunkline's own checks."""
    if dim != other_dim:
        raise ValueError(
            f"{name} has head dim {dim}, but {other_name} has {other_dim}. Give them the same."
        )


def _aligned(tensor: Tensor, dim: int) -> Tensor:
    """A copy wherever FlashAttention makes one too."""
    missing = -dim % DIM_MULTIPLE
    return with_contiguous_rows(pad(tensor, (0, missing)) if missing else tensor)


def _claim_padding(q: Tensor, keywords: dict[str, Any]) -> None:
    """Rows of q past the last offset become unused rows of the last request. A GPU skips them."""
    offsets = keywords.get("cu_seqlens_q")
    if offsets is None or not can_read(offsets) or offsets.ndim != 1 or offsets.numel() < 2:
        return
    if offsets[-1].item() < q.shape[0]:
        keywords["cu_seqlens_q"] = extended = offsets.clone()
        extended[-1] = q.shape[0]
        if keywords.get("seqused_q") is None:
            keywords["seqused_q"] = offsets.diff()
