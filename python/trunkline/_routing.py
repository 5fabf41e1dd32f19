"""Which code serves a call. Deciding that imports no PyTorch.

Four modules have the calls, under the same names and with the groups of `_arguments`:

    _eager                   the extension, directly
    _torch.traced            operators, while torch.compile or torch.export records the call
    _torch.differentiable    autograd, where an input needs a gradient
    _fallback                PyTorch's operations, on devices that we have no kernels for
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from trunkline import _eager
from trunkline._arrays import Array, is_traced

_Result = TypeVar("_Result")

_is_forced = False


def force_fallback(forced: bool = True) -> None:
    """Makes new plans and calls on any tensor use PyTorch's operations in place of our kernels.

    Devices that we have no kernels for use them anyway. NumPy's arrays are not affected.
    """
    global _is_forced
    _is_forced = forced


def needs_fallback(tensor: Array) -> bool:
    if _is_forced or tensor.is_cpu:
        return _is_forced
    if not tensor.is_cuda:
        return not tensor.is_meta
    # AMD's and MetaX's builds of PyTorch call their devices "cuda" too.
    version = sys.modules["torch"].version
    return bool(version.hip or getattr(version, "maca", None) or "metax" in version.__version__)


def is_tensor(array: Array) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def traced() -> Any:
    from trunkline._torch import traced

    return traced


def fallback() -> Any:
    from trunkline import _fallback

    return _fallback


def differentiable() -> Any:
    from trunkline._torch import differentiable

    return differentiable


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
    return traced() if is_traced() else _eager
