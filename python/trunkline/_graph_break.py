"""Keeps torch.compile out of a call. Importing this imports PyTorch's compiler."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

_WHY = {
    "reason": "trunkline cannot make or inspect a plan, or use a SequenceCache, inside a graph. Do "
    "that outside the compiled function. A plan that is passed in compiles with update and run."
}
_disable: Any = torch.compiler.disable


@_disable(**(_WHY if "reason" in inspect.signature(_disable).parameters else {}))  # type: ignore[untyped-decorator]
def call_outside_the_graph(function: Callable[..., Any], *arguments: object) -> Any:
    return function(*arguments)
