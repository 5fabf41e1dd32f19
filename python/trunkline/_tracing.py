"""Noticing torch.compile, without importing PyTorch."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from trunkline import _eager
from trunkline._arrays import Array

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


def untraced(function: Callable[..., _Result], *arguments: object) -> _Result:
    """For calls that no operator stands for. torch.compile breaks its graph around them."""
    # Not `is_traced`: Dynamo may run this frame as it is, and still trace those that it calls.
    if "torch._dynamo" not in sys.modules:
        return function(*arguments)
    from trunkline._graph_break import call_outside_the_graph

    return cast(_Result, call_outside_the_graph(function, *arguments))


def calls_for(array: Array) -> Any:
    """`_eager`, or `traced()` while PyTorch records a call on this array."""
    return traced() if is_traced() and is_tensor(array) else _eager
