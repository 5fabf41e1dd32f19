"""The operators that autograd differentiates. Unlike those of `operators`, they return results."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from trunkline import _eager
from trunkline._arguments import Group
from trunkline._torch.dispatch import can_bypass
from trunkline._torch.operators import CHOICES, DROPOUT, TABLES
from trunkline._torch.registration import library, operator

# What has a gradient comes first.
_CALL = (
    ("Tensor q", "Tensor k", "Tensor v", "Tensor? sink_logits"),
    TABLES,
    CHOICES,
    ("float? scale", "float softcap=0.0", "Tensor? alibi_slopes=None"),
    DROPOUT,
    "bool deterministic=False",
)
_UPSTREAM = "Tensor out", "Tensor lse", "Tensor d_out", "Tensor? d_lse"
_STATE = "(Tensor, Tensor)"
_NEW_STATE = None, None, True


def _layer_and_scoring(inputs: Group, scores: Group) -> tuple[Group, Group]:
    q, k, v, sink_logits = inputs
    return (q, k, v, None, None), (*scores, sink_logits, None, None, None, None)


def _empty_state(like: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    return like.new_empty(shape), like.new_empty(shape[:-1], dtype=torch.float32)


def _fake_forward(inputs: Group, *_: object) -> tuple[Tensor, Tensor]:
    q, _k, v, _sink_logits = inputs
    return _empty_state(q, q.shape[:-1] + v.shape[-1:])


def _forward(
    inputs: Group, tables: Group, choices: Group, scores: Group, dropout: Group, deterministic: bool
) -> Any:
    layer, scoring = _layer_and_scoring(inputs, scores)
    return _eager.attention(layer, tables, choices, None, scoring, _NEW_STATE, dropout)


def _fake_backward(upstream: Group, inputs: Group, *_: object) -> Group:
    return tuple(inputs[0].new_empty(0) if x is None else x.new_empty(x.shape) for x in inputs)


def _backward(
    upstream: Group,
    inputs: Group,
    tables: Group,
    choices: Group,
    scores: Group,
    dropout: Group,
    deterministic: bool,
) -> Group:
    q, k, v, sink_logits = inputs
    out, lse, d_out, d_lse = upstream
    if d_out.stride(-1) != 1:  # as that of a sum
        upstream = out, lse, d_out.contiguous(), d_lse
    if (rows := tables[-1]) is not None:
        # A bad row on a GPU has made its LSE NaN, which reaches the gradients.
        rows = rows.to(k.device, torch.int64).clamp(0, len(k) - 1)
        inputs, tables = (q, k[rows], v[rows], sink_logits), (*tables[:-1], None)
    layer, scoring = _layer_and_scoring(inputs, scores)
    d_q, d_k, d_v, *d_sink_logits = _eager.attention_backward(
        layer, upstream, tables, choices, scoring, dropout, deterministic
    )
    if rows is not None:
        d_k, d_v = _sum_rows(d_k, rows, k), _sum_rows(d_v, rows, v)
    return d_q, d_k, d_v, d_sink_logits[0] if d_sink_logits else None


def _backward_kernel(*groups: Any) -> Group:
    """The operator's last gradient is empty if there are no sink logits."""
    d_q, d_k, d_v, d_sink_logits = _backward(*groups)
    return d_q, d_k, d_v, d_q.new_empty(0) if d_sink_logits is None else d_sink_logits


def _sum_rows(gradients: Tensor, rows: Tensor, like: Tensor) -> Tensor:
    sums = like.new_zeros(like.shape, dtype=torch.float32)
    # Each is the one that adds in a fixed order on that device.
    if like.is_cpu:
        sums.index_add_(0, rows, gradients.float())
    else:
        sums.index_put_((rows,), gradients.float(), accumulate=True)
    return sums.to(like.dtype)


class _Attention(torch.autograd.Function):
    """`inputs` is the first group of `_CALL`, and `options` are the others."""

    @staticmethod
    def forward(ctx: Any, attend: Callable[..., Group], options: Group, *inputs: Tensor) -> Group:
        state = attend(inputs, *options)
        tables, choices, scores, dropout, deterministic = options
        ctx.save_for_backward(*state, *inputs, *tables, scores[2], dropout[1])
        ctx.options = choices, scores[:2], dropout[0], deterministic
        ctx.set_materialize_grads(False)
        return state

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Group:
        out, lse, q, k, v, sink_logits, *tables, alibi_slopes, key = ctx.saved_tensors
        choices, numbers, probability, deterministic = ctx.options
        if d_out is None:
            d_out = out.new_zeros(out.shape[-1]).expand(out.shape)
        # With grad mode on, the operator stands in the graph to refuse a double backward.
        is_direct = not torch.is_grad_enabled() and can_bypass(d_out, d_lse, q, k, v)
        d_q, d_k, d_v, d_sink_logits = (_backward if is_direct else attention_backward)(
            (out, lse, d_out, d_lse),
            (q, k, v, sink_logits),
            tuple(tables),
            choices,
            (*numbers, alibi_slopes),
            (probability, key),
            deterministic,
        )
        return None, None, d_q, d_k, d_v, None if sink_logits is None else d_sink_logits


def _forward_below_autograd(*groups: object) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return attention_forward(*groups)


def _record_forward(inputs: Group, *options: object) -> Any:
    return _Attention.apply(_forward_below_autograd, options, *inputs)


def attention_forward_directly(inputs: Group, *options: object) -> Any:
    """What `attention_forward` does, for a call that can bypass the dispatcher."""
    return _Attention.apply(_forward, options, *inputs)


attention_forward = operator(
    "attention_forward", *_CALL, returns=_STATE, fake=_fake_forward, autograd=_record_forward
)(_forward)
attention_backward = operator(
    "attention_backward",
    _UPSTREAM,
    *_CALL,
    returns="(Tensor, Tensor, Tensor, Tensor)",
    fake=_fake_backward,
)(_backward_kernel)


def _refuse_double_backward(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise NotImplementedError(
        "A gradient of trunkline's attention is itself being differentiated, but there is no "
        "double backward. For second derivatives, use PyTorch's attention with SDPBackend.MATH."
    )


@operator(
    "merge_forward",
    "Tensor outs",
    "Tensor lses",
    returns=_STATE,
    fake=lambda outs, lses: _empty_state(outs, outs.shape[1:]),
)
def merge_forward(outs: Tensor, lses: Tensor) -> Any:
    return _eager.merge(outs, lses, _NEW_STATE)


def _save_parts(ctx: Any, inputs: Group, output: Group) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate_merge(ctx: Any, d_out: Tensor, d_lse: Tensor) -> Group:
    """out = sum(weight * part), where the weights are the softmax of the parts' LSEs."""
    outs, lses = ctx.saved_tensors
    is_empty = lses.isinf()
    weights = lses.masked_fill(is_empty, -torch.inf).softmax(0).masked_fill(is_empty, 0)
    d_out = d_out.float()
    d_weights = (outs * d_out).sum(-1).masked_fill(is_empty, 0)
    d_lses = weights * (d_weights - (weights * d_weights).sum(0) + d_lse)
    d_outs = (weights[..., None] * d_out).to(outs.dtype)
    return d_outs.masked_fill_(is_empty[..., None], 0), d_lses.masked_fill_(is_empty, 0)


torch.library.register_autograd(
    "trunkline::attention_backward", _refuse_double_backward, lib=library
)
torch.library.register_autograd(
    "trunkline::merge_forward", _differentiate_merge, setup_context=_save_parts, lib=library
)
