"""The operators that autograd differentiates. Unlike those of `operators`, they return results."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from trunkline import _eager
from trunkline._arguments import Group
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


@operator("attention_forward", *_CALL, returns=_STATE, fake=_fake_forward)
def attention_forward(
    inputs: Group, tables: Group, choices: Group, scores: Group, dropout: Group, deterministic: bool
) -> Any:
    layer, scoring = _layer_and_scoring(inputs, scores)
    return _eager.attention(layer, tables, choices, None, scoring, _NEW_STATE, dropout)


def _fake_backward(upstream: Group, inputs: Group, *_: object) -> Group:
    return tuple(inputs[0].new_empty(0) if x is None else x.new_empty(x.shape) for x in inputs)


@operator(
    "attention_backward",
    _UPSTREAM,
    *_CALL,
    returns="(Tensor, Tensor, Tensor, Tensor)",
    fake=_fake_backward,
)
def attention_backward(
    upstream: Group,
    inputs: Group,
    tables: Group,
    choices: Group,
    scores: Group,
    dropout: Group,
    deterministic: bool,
) -> Group:
    """The last gradient is empty if there are no sink logits."""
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
    return d_q, d_k, d_v, d_sink_logits[0] if d_sink_logits else q.new_empty(0)


def _sum_rows(gradients: Tensor, rows: Tensor, like: Tensor) -> Tensor:
    sums = like.new_zeros(like.shape, dtype=torch.float32)
    # Each is the one that adds in a fixed order on that device.
    if like.is_cpu:
        sums.index_add_(0, rows, gradients.float())
    else:
        sums.index_put_((rows,), gradients.float(), accumulate=True)
    return sums.to(like.dtype)


class _Attention(torch.autograd.Function):
    """`register_autograd` would spend 0.25 ms a call on the defaults of so many arguments."""

    @staticmethod
    def forward(ctx: Any, *call: object) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            state = torch.ops.trunkline.attention_forward.default(*call)
        ctx.save_for_backward(*state, *(x if isinstance(x, Tensor) else None for x in call))
        ctx.options = [None if isinstance(x, Tensor) else x for x in call]
        ctx.set_materialize_grads(False)
        return state

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Group:
        out, lse, *tensors = ctx.saved_tensors
        call = [option if x is None else x for x, option in zip(tensors, ctx.options, strict=True)]
        if d_out is None:
            d_out = out.new_zeros(out.shape[-1]).expand(out.shape)
        gradients = torch.ops.trunkline.attention_backward.default(out, lse, d_out, d_lse, *call)
        return tuple(gradients[i] if need else None for i, need in enumerate(ctx.needs_input_grad))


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


torch.library.impl("trunkline::attention_forward", "Autograd", _Attention.apply, lib=library)
torch.library.register_autograd(
    "trunkline::attention_backward", _refuse_double_backward, lib=library
)
torch.library.register_autograd(
    "trunkline::merge_forward", _differentiate_merge, setup_context=_save_parts, lib=library
)
