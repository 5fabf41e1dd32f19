"""Attention by batched matrix products in float32, with a running softmax."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trunkline._fallback.batches import Batch
from trunkline._fallback.caches import gather, is_first_columns

# Stands for the maximum of no scores, since -inf minus -inf is NaN.
_LOWEST = torch.finfo(torch.float32).min


def attend(
    batches: Sequence[Batch],
    q: Tensor,
    caches: tuple[Tensor, Tensor, Tensor | None],
    softcap: float,
    sink_logits: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The output and the LSE. q is scaled, and [tokens, q_heads, qk_dim + rope_dim]."""
    kv_heads, v_dim = caches[1].shape[-2:]
    # Head-major, after a token for the padding of batches to write to.
    q = torch.cat([q.new_zeros(1, *q.shape[1:]), q])
    q = q.view(len(q), kv_heads, -1, q.shape[-1]).transpose(0, 1).contiguous()
    out = q.new_zeros(*q.shape[:-1], v_dim)
    total = q.new_zeros(*q.shape[:-1], 1)
    maximum = torch.full_like(total, _LOWEST)
    if sink_logits is not None:
        sinks = sink_logits.float().reshape(kv_heads, 1, -1, 1)
        maximum = maximum.maximum(sinks)
        total = (sinks - maximum).exp()

    for batch in batches:
        stack = kv_heads * batch.pieces
        k, v = (x.reshape(stack, -1, x.shape[-1]) for x in _keys_and_values(caches, batch.slots))
        own_q, own_out, own_total, old_maximum = (
            x.index_select(1, batch.tokens).view(stack, -1, x.shape[-1])
            for x in (q, out, total, maximum)
        )
        # Autocast leaves products alone that are given their output.
        scores = torch.bmm(own_q, k.mT, out=q.new_empty(stack, own_q.shape[1], k.shape[1]))
        if softcap:
            scores.div_(softcap).tanh_().mul_(softcap)
        if batch.visible is not None:
            key = torch.arange(k.shape[1], device=q.device)
            hidden = (key < batch.visible[0]) | (key >= batch.visible[1])
            scores.view(kv_heads, *hidden.shape[:2], -1, len(key)).masked_fill_(hidden, -math.inf)
        new_maximum = old_maximum.maximum(scores.amax(-1, keepdim=True))
        weights, decay = scores.sub_(new_maximum).exp_(), (old_maximum - new_maximum).exp_()
        own_out.mul_(decay).baddbmm_(weights, v)
        own_total.mul_(decay).add_(weights.sum(-1, keepdim=True))
        for whole, own in ((out, own_out), (total, own_total), (maximum, new_maximum)):
            whole.index_copy_(1, batch.tokens, own.view(kv_heads, -1, *whole.shape[2:]))

    # A total is 0 or at least 1.
    out, lse = out.div_(total.clamp(min=1)), (maximum + total.log())[..., 0]
    return out[:, 1:].transpose(0, 1).flatten(1, 2), lse[:, 1:].transpose(0, 1).flatten(1, 2)


def _keys_and_values(
    caches: tuple[Tensor, Tensor, Tensor | None], slots: Tensor
) -> tuple[Tensor, Tensor]:
    k_cache, v_cache, k_rope_cache = caches
    k = gather(k_cache, slots)
    is_latent = is_first_columns(v_cache, k_cache)
    v = k[..., : v_cache.shape[-1]] if is_latent else gather(v_cache, slots)
    return k if k_rope_cache is None else torch.cat([k, gather(k_rope_cache, slots)], -1), v
