"""Merging states whose LSE is in base 2."""

import math

import torch
from torch import Tensor

import trunkline as tl

LOG2_E = math.log2(math.e)


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """Merges v [tokens, states, heads, dim] and s [tokens, states, heads] along their states."""
    out, lse = tl.merge(v.transpose(0, 1), s.float().transpose(0, 1) / LOG2_E)
    return out, lse.mul_(LOG2_E)


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """Merges two states, each of v [tokens, heads, dim] and s [tokens, heads]."""
    return merge_states(torch.stack([v_a, v_b], 1), torch.stack([s_a, s_b], 1))


def merge_state_in_place(
    v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None
) -> None:
    """Merges the other state into (v, s), except for the tokens where `mask` [tokens] is false."""
    v_merged, s_merged = merge_state(v, s, v_other, s_other)
    if mask is not None:
        if mask.shape != v.shape[:1]:
            raise ValueError(
                f"mask has shape {list(mask.shape)}. Give one flag for each of the {len(v)} tokens."
            )
        v_merged = v_merged.where(mask.bool()[:, None, None], v)
        s_merged = s_merged.where(mask.bool()[:, None], s)
    v.copy_(v_merged)
    s.copy_(s_merged)
