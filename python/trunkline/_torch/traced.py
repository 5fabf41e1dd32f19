"""The functions of `_eager` as operators, for PyTorch to trace.

Eager calls do not come here, since the dispatcher takes longer than a small call.
"""

from __future__ import annotations  # PyTorch cannot trace the `|` in those of inner functions

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trunkline._arguments import LAYER_NAMES, SCORING_NAMES, Group
from trunkline._arrays import Array, refuse_gradients
from trunkline._torch import gradient_operators, operands, operators
from trunkline._torch.pooled_inputs import pin_offsets


def _scales(scales: Group) -> Group:
    """Their arrays, and then their numbers."""
    scales = tuple(operands.unboxed(scale) for scale in scales)
    arrays = [None if isinstance(scale, (int, float)) else scale for scale in scales]
    return *arrays, *[scale if isinstance(scale, (int, float)) else 1.0 for scale in scales]


def _scoring(scoring: Group) -> Group:
    refuse_gradients(SCORING_NAMES, scoring)
    return (
        operands.unboxed(scoring[0]),
        operands.unboxed(scoring[1]),
        *scoring[2:-3],
        *_scales(scoring[-3:]),
    )


def _rotary(rotary: Group) -> Group:
    refuse_gradients(("rotary_cos", "rotary_sin"), rotary)
    return *rotary[:3], operands.indices(rotary[3])


def _stand_in(tensor: Tensor | None) -> Tensor | None:
    """For an operator to write to in place of a caller's tensor, which may be a view."""
    return None if tensor is None else tensor.new_empty(tensor.shape)


def _finish(written: Any, given: Tensor | None) -> Any:
    return written if given is None else given.copy_(written)


def _with_outputs(
    call: Callable[[Group], None], like: Tensor, shape: Sequence[int], results: Group
) -> Any:
    given_out, given_lse, return_lse = results
    refuse_gradients(("out", "lse"), results)
    out, lse = _stand_in(given_out), _stand_in(given_lse)
    if out is None:
        is_float8 = like.dtype == torch.float8_e4m3fn
        out = like.new_empty(shape, dtype=torch.bfloat16 if is_float8 else like.dtype)
    if lse is None and return_lse:
        lse = like.new_empty(shape[:-1], dtype=torch.float32)
    call((out, lse))
    out = _finish(out, given_out)
    return out if lse is None else (out, _finish(lse, given_lse))


def _hide_view(k: Tensor | None, v: Tensor | None) -> Any:
    return v if k is None or v is None else torch.ops.trunkline._hide_view(k, v)


def _attend(
    call: Callable[[Group, Group, Group, Group | None], None],
    layer: Group,
    new: Group | None,
    scoring: Group,
    results: Group,
) -> Any:
    """`call` takes the layer, the outputs, the scoring, and the new tokens or None."""
    scoring = _scoring(scoring)
    refuse_gradients(LAYER_NAMES, layer)
    q, k_cache, v_cache, q_rope, k_rope_cache = layer
    hidden = q, k_cache, _hide_view(k_cache, v_cache), q_rope, k_rope_cache

    def fill(outputs: Group) -> None:
        if new is None:
            call(hidden, outputs, scoring, None)
            return
        refuse_gradients(("k", "v", "k_rope"), new)
        k, v, k_rope, rotary = new
        pin_offsets(k_cache)
        pin_offsets(v_cache if k_rope_cache is None else k_rope_cache)
        # With a rotary part apart, v_cache is k_cache.
        caches = k_cache, hidden[2] if k_rope_cache is None else k_rope_cache
        operators.fence(caches, None)
        call(hidden, outputs, scoring, (k, _hide_view(k, v), k_rope, *_rotary(rotary)))
        operators.fence(caches, outputs[0])

    return _with_outputs(fill, q, q.shape[:-1] + v_cache.shape[-1:], results)


def paged_attention(
    layer: Group,
    new: Group | None,
    tables: Group,
    choices: Group,
    workspace: Tensor | None,
    scoring: Group,
    results: Group,
) -> Any:
    def call(layer: Group, outputs: Group, scoring: Group, new: Group | None) -> None:
        groups = layer, operands.tables(tables), outputs, scoring, choices, _stand_in(workspace)
        if new is None:
            operators.paged_attention(*groups)
        else:
            operators.paged_attention_unseen(*groups, new)

    return _attend(call, layer, new, scoring, results)


def attention(
    layer: Group,
    tables: Group,
    choices: Group,
    workspace: Tensor | None,
    scoring: Group,
    results: Group,
    dropout: Group | None,
    deterministic: bool,
) -> Any:
    def call(layer: Group, outputs: Group, scoring: Group, new: Group | None) -> None:
        groups = layer, operands.tables(tables), outputs, scoring, choices, _stand_in(workspace)
        operators.attention(*groups, operands.dropout(dropout, layer[0]))

    refuse_gradients(("q", "k", "v", "q_rope", "k_rope"), layer)
    return _attend(call, layer, None, scoring, results)


def attention_backward(
    layer: Group,
    upstream: Group,
    tables: Group,
    choices: Group,
    scoring: Group,
    dropout: Group | None,
    deterministic: bool,
) -> Any:
    refuse_gradients(("q", "k", "v"), layer)
    refuse_gradients(("out", "lse", "d_out", "d_lse"), upstream)
    refuse_gradients(SCORING_NAMES, scoring)
    groups = operands.gradient_groups(layer, tables, choices, scoring, dropout)
    gradients = gradient_operators.attention_backward(upstream, *groups, deterministic)
    return gradients[:3] if scoring[3] is None else gradients


def run(handle: Tensor, layer: Group, new: Group | None, scoring: Group, results: Group) -> Any:
    def call(layer: Group, outputs: Group, scoring: Group, new: Group | None) -> None:
        if new is None:
            operators.run(handle, layer, outputs, scoring)
        else:
            operators.run_unseen(handle, layer, outputs, scoring, new)

    return _attend(call, layer, new, scoring, results)


def update(handle: Tensor, tables: Group) -> None:
    operators.update(handle, operands.tables(tables))


def merge(outs: Tensor, lses: Tensor, results: Group) -> Any:
    def fill(outputs: Group) -> None:
        operators.merge(outs, lses, outputs)

    refuse_gradients(("outs", "lses"), (outs, lses))
    return _with_outputs(fill, outs, outs.shape[1:], results)


def append(new: Group, caches: Group, slots: Array, scales: Group, rotary: Group) -> None:
    refuse_gradients(("k", "v", "k_cache", "v_cache", "k_scale", "v_scale"), new + caches + scales)
    pin_offsets(caches[0])
    pin_offsets(caches[1])
    operators.append(new, caches, operands.indices(slots), _scales(scales), _rotary(rotary))


def rotate(x: Tensor, rotary: Group, out: Tensor | None) -> Any:
    refuse_gradients(("x", "out"), (x, out))
    result = _stand_in(x if out is None else out)
    operators.rotate(x, result, _rotary(rotary))
    return _finish(result, out)
