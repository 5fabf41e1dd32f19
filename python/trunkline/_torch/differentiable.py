"""The functions of `_eager` that have gradients, for calls that need them.

What the backward pass would turn down is refused here, where the caller can tell why.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trunkline._arguments import Group
from trunkline._arrays import refuse_gradients, refuse_tangents
from trunkline._routing import needs_fallback
from trunkline._torch import gradient_operators, operands
from trunkline._torch.dispatch import can_bypass
from trunkline._training import MAX_HEAD_DIM

_DTYPES = torch.float32, torch.float16, torch.bfloat16
_CONSTANTS = frozenset({bool, int, float, tuple, type(None)})
_TENSORS = frozenset({Tensor, torch.nn.Parameter, type(None)})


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
    q, k, v, _, _ = layer
    _check_inputs(("q", "k", "v"), (q, k, v), results)
    _check_heads(q, k, v)
    _check_options(layer, choices, scoring)
    groups = operands.gradient_groups(layer, tables, choices, scoring, dropout)
    if can_bypass(q, k, v) and _are_plain(*groups):
        state = gradient_operators.attention_forward_directly(*groups, deterministic)
    else:
        state = _call(gradient_operators.attention_forward, *groups, deterministic)
    return state if results[2] else state[0]


def merge(outs: Tensor, lses: Tensor, results: Group) -> Any:
    _check_inputs(("outs", "lses"), (outs, lses), results)
    refuse_tangents(("outs", "lses"), (outs, lses))
    return gradient_operators.merge_forward(outs, lses)


def _are_plain(inputs: Group, _: Group, choices: Group, scores: Group, dropout: Group) -> bool:
    """The dispatcher converts other options, which might change before the backward pass."""
    numbers, arrays = (*choices, *scores[:2], dropout[0]), (inputs[3], scores[2], dropout[1])
    return _CONSTANTS.issuperset(map(type, numbers)) and _TENSORS.issuperset(map(type, arrays))


def _call(operator: Callable[..., Any], *arguments: object) -> Any:
    """The dispatcher's error for an argument of the wrong type becomes the usual one."""
    try:
        return operator(*arguments)
    except RuntimeError as error:
        _, found, mistake = str(error).partition("Expected a value of type")
        if not found:
            raise
        raise TypeError(found + mistake.partition("\n")[0]) from None


def _refusal(what: str, remedy: str) -> str:
    return (
        f"{what}, which the backward pass does not take, and an input requires grad. {remedy} "
        "For inference, use torch.no_grad()."
    )


def _refuse_given(remedy: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(_refusal(f"{name} is given", remedy))


def _check_options(layer: Group, choices: Group, scoring: Group) -> None:
    q, k, v, q_rope, k_rope = layer
    sink_logits, tree_mask, q_scale, k_scale, v_scale = scoring[3:]
    if not (q_rope is k_rope is tree_mask is q_scale is k_scale is v_scale is None):
        _refuse_given("Join the parts of q and of k.", q_rope=q_rope, k_rope=k_rope)
        _refuse_given("Attend to each branch, and merge.", tree_mask=tree_mask)
        for name, factor in (("q_scale", q_scale), ("k_scale", k_scale), ("v_scale", v_scale)):
            if not (isinstance(factor, (int, float)) and factor == 1):
                _refuse_given("Multiply the tensor itself.", **{name: factor})
    refuse_gradients(("scale", "softcap", "alibi_slopes"), scoring)
    refuse_tangents(("q", "k", "v", "sink_logits"), (q, k, v, sink_logits))
    if choices[0] is None:  # which the dispatcher would take for False
        raise TypeError("causal is None. Give True or False.")


def _check_inputs(names: tuple[str, ...], tensors: Group, results: Group) -> None:
    for name, tensor in zip(names, tensors, strict=True):
        if not isinstance(tensor, Tensor):
            what = f"{name} is of type {type(tensor).__name__}"
            raise TypeError(_refusal(what, "Pass a tensor."))
        if tensor.dtype not in _DTYPES:
            what = f"{name} has dtype {tensor.dtype}"
            raise TypeError(_refusal(what, "Convert it to bfloat16, float16 or float32."))
    if needs_fallback(tensors[0]):
        what = f"{names[0]} on {tensors[0].device} runs by the fallback to PyTorch's operations"
        raise ValueError(_refusal(what, "Train with scaled_dot_product_attention there."))
    if not (results[0] is results[1] is None):
        _refuse_given("Use the result that is returned.", out=results[0], lse=results[1])


def _check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in (("k", k), ("v", v)):
        if tensor.dtype != q.dtype:
            what = f"{name} has dtype {tensor.dtype} beside q's {q.dtype}"
            raise TypeError(_refusal(what, "Give them the same."))
        if tensor.ndim and tensor.shape[-1] > MAX_HEAD_DIM:
            what = f"{name} has a head dim of {tensor.shape[-1]}, over {MAX_HEAD_DIM}"
            raise ValueError(_refusal(what, "Expand a latent into its heads."))
