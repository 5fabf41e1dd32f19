"""For calls without gradients: a forward pass that works in grad mode, as FlashAttention's does."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, ParamSpec

import torch
from torch import Tensor

_Parameters = ParamSpec("_Parameters")
Results = tuple[Tensor, Any]  # the output, and the LSE or None


# An operator, since torch.compile traces a backward pass that may never run.
@torch.library.custom_op("trunkline::_refuse_backward", mutates_args=())
def _refuse_backward(gradient: Tensor) -> Tensor:
    raise NotImplementedError(
        "backward has reached a flash_attn call that has no backward pass: one with a KV cache, a "
        "block_table, FP8, qv, a head dim over 256 or alibi_slopes that require grad, or "
        "flash_attn_combine. Detach its result, or train without those."
    )


_refuse_backward.register_fake(lambda gradient: gradient.new_empty(()))


class _DependsOn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, source: Tensor) -> Tensor:
        ctx.shape, ctx.dtype = source.shape, source.dtype
        return result.clone()  # an alias could not be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, _refuse_backward(gradient).to(ctx.dtype).expand(ctx.shape)


def _needing_gradients(arguments: Iterable[Any]) -> list[Tensor]:
    found = []
    for argument in arguments:
        if argument is None:  # as most are
            continue
        if getattr(argument, "requires_grad", False):
            found.append(argument)
        elif isinstance(argument, tuple):
            found += _needing_gradients(argument)
    return found


def forward_only(function: Callable[_Parameters, Results]) -> Callable[_Parameters, Results]:
    """Ties the results to each argument that requires grad, so that none gets a silent zero."""

    @wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> Results:
        sources = _needing_gradients((*args, *kwargs.values())) if torch.is_grad_enabled() else []
        if not sources:
            return function(*args, **kwargs)
        with torch.no_grad():
            out, lse = function(*args, **kwargs)
        tie: Any = _DependsOn.apply
        for source in sources:
            out, lse = tie(out, source), None if lse is None else tie(lse, source)
        return out, lse

    return call
