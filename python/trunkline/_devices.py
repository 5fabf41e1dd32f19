"""Which tensors the extension has no kernels for."""

import sys

from trunkline._arrays import Array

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
