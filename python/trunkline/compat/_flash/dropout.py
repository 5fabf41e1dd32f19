"""FlashAttention-2's dropout, and the array in which it shows what was dropped."""

from typing import Any

import torch
from torch import Tensor

from trunkline._training import draw_key
from trunkline.compat._flash.attention import Options, attend
from trunkline.compat._flash.tokens import Packing, locate

_BLOCK = 128  # FlashAttention-2 rounds both lengths up to this


def dropout_keywords(probability: float, q: Tensor) -> dict[str, Any]:
    return {} if probability == 0 else {"dropout": probability, "dropout_key": draw_key(q)}


def signed_weights(
    q: Tensor, k: Tensor, packing: Packing | None, options: Options, dropout: dict[str, Any]
) -> Tensor:
    """S_dmask: the softmax as (batch, heads, queries, keys), negated where it was dropped.

    The kernels never store their weights, but attention over columns of the identity gives them.
    """
    if not dropout:
        return q.new_empty(0)
    q, k = q.detach(), k.detach()
    if packing is None:
        keywords, batch, lengths = {}, q.shape[0], (q.shape[1], k.shape[1])
    else:
        keywords, batch, lengths = packing.keywords(), len(packing.cu_seqlens_q) - 1, packing[2:]
    queries, keys = (-(-length // _BLOCK) * _BLOCK for length in lengths)
    request, query = locate(q, keywords.get("cu_seqlens_q"))
    _, key = locate(k, keywords.get("cu_seqlens_k"))
    # Padding past the last offset has index -1, and lands in the spare row.
    signed = q.new_zeros(batch, queries + 1, q.shape[-2], keys)
    for first in range(0, keys, _BLOCK):
        columns = torch.arange(first, first + _BLOCK, device=k.device)
        v = (key[..., None, None] == columns).to(q.dtype).expand(*k.shape[:-1], _BLOCK)
        weights, _ = attend(q, k, v, None, options, **keywords)
        kept, _ = attend(q, k, v, None, options, **keywords, **dropout)
        signed[request, query, :, first : first + _BLOCK] = weights.where(kept > 0, -weights)
    return signed[:, :-1].transpose(1, 2).contiguous()
