"""The functions of `_eager` that have gradients, for calls that need them.

Eager calls go through the operators too, so that selective checkpointing can keep their results.
What the backward pass would turn down is refused here, where the caller can tell why.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trunkline._arguments import Group
from trunkline._arrays import refuse_gradients, refuse_tangent
from trunkline._routing import needs_fallback
from trunkline._torch import gradient_operators, operands
from trunkline._training import MAX_HEAD_DIM

_DTYPES = torch.float32, torch.float16, torch.bfloat16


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
    q, k, v, q_rope, k_rope = layer
    _, _, alibi_slopes, sink_logits, tree_mask, q_scale, k_scale, v_scale = scoring
    _check_inputs({"q": q, "k": k, "v": v}, results)
    _check_heads(q, k, v)
    _refuse_given("Join the parts of q and of k.", q_rope=q_rope, k_rope=k_rope)
    _refuse_given("Attend to each branch, and merge.", tree_mask=tree_mask)
    for name, scale in (("q_scale", q_scale), ("k_scale", k_scale), ("v_scale", v_scale)):
        if not (isinstance(scale, (int, float)) and scale == 1):
            _refuse_given("Multiply the tensor itself.", **{name: scale})
    refuse_gradients(("scale", "softcap", "alibi_slopes"), scoring)
    if choices[0] is None:  # which the dispatcher would take for False
        raise TypeError("causal is None. Give True or False.")
    _refuse_tangents({"alibi_slopes": alibi_slopes, "sink_logits": sink_logits})
    groups = operator_groups(layer, tables, choices, scoring, dropout)
    out, lse = _call(gradient_operators.attention_forward, *groups, deterministic)
    return (out, lse) if results[2] else out


def merge(outs: Tensor, lses: Tensor, results: Group) -> Any:
    _check_inputs({"outs": outs, "lses": lses}, results)
    return gradient_operators.merge_forward(outs, lses)


def operator_groups(
    layer: Group, tables: Group, choices: Group, scoring: Group, dropout: Group | None
) -> Group:
    """The groups that the operators of both passes take."""
    scale, softcap, alibi_slopes, sink_logits = scoring[:4]
    return (
        (*layer[:3], sink_logits),
        operands.tables(tables),
        choices,
        (operands.unboxed(scale), operands.unboxed(softcap), alibi_slopes),
        operands.dropout(dropout, layer[0]),
    )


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


def _refuse_tangents(arrays: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling():
        for name, array in arrays.items():
            if isinstance(array, Tensor):
                refuse_tangent(torch, name, array)


def _check_inputs(tensors: dict[str, Any], results: Group) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            what = f"{name} is of type {type(tensor).__name__}"
            raise TypeError(_refusal(what, "Pass a tensor."))
        if tensor.dtype not in _DTYPES:
            what = f"{name} has dtype {tensor.dtype}"
            raise TypeError(_refusal(what, "Convert it to bfloat16, float16 or float32."))
        if needs_fallback(tensor):
            what = f"{name} on {tensor.device} runs by the fallback to PyTorch's operations"
            raise ValueError(_refusal(what, "Train with scaled_dot_product_attention there."))
    _refuse_tangents(tensors)
    _refuse_given("Use the result that is returned.", out=results[0], lse=results[1])


def _check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in (("k", k), ("v", v)):
        if tensor.dtype != q.dtype:
            what = f"{name} has dtype {tensor.dtype} beside q's {q.dtype}"
            raise TypeError(_refusal(what, "Give them the same."))
        if tensor.ndim and tensor.shape[-1] > MAX_HEAD_DIM:
            what = f"{name} has a head dim of {tensor.shape[-1]}, over {MAX_HEAD_DIM}"
            raise ValueError(_refusal(what, "Expand a latent into its heads."))
