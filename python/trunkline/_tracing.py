"""Noticing torch.compile, without importing PyTorch."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from trunkline import _eager
from trunkline._arrays import Array
from trunkline._devices import needs_fallback

_Result = TypeVar("_Result")


def is_traced() -> bool:
    """Whether torch.compile or torch.export is recording this call."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_compiling()


def is_tensor(array: Array) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def traced() -> Any:
    """The module that has the functions of `_eager`, for PyTorch to trace."""
    from trunkline import torch_ops  # which imports PyTorch

    return torch_ops


def fallback() -> Any:
    """The module that has the functions of `_eager`, for devices without our kernels."""
    from trunkline import _fallback  # which imports PyTorch

    return _fallback


def differentiable() -> Any:
    """The module that has some functions of `_eager`, for autograd to differentiate."""
    from trunkline import _differentiable  # which imports PyTorch

    return _differentiable


def untraced(function: Callable[..., _Result], *arguments: object) -> _Result:
    """For calls that no operator stands for. torch.compile breaks its graph around them."""
    # Not `is_traced`: Dynamo may run this frame as it is, and still trace those that it calls.
    if "torch._dynamo" not in sys.modules:
        return function(*arguments)
    from trunkline._graph_break import call_outside_the_graph

    return cast(_Result, call_outside_the_graph(function, *arguments))


def calls_for(array: Array, learning: tuple[Array, ...] = ()) -> Any:
    """`_eager`, `fallback()`, or `traced()` while PyTorch records a call on this array.

    Or `differentiable()`, if one of `learning` needs a gradient.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return _eager
    if learning and torch.is_grad_enabled():
        for other in learning:
            if other is not None and getattr(other, "requires_grad", False):
                return differentiable()
    if needs_fallback(array):
        return fallback()
    return traced() if torch.compiler.is_compiling() else _eager
