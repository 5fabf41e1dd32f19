"""The array library that holds a case and computes its reference."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

HostArray = NDArray[Any]
Array: TypeAlias = Any
"""An array of the library in use. Only what NumPy and PyTorch spell alike is done with it."""


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
    """Starts on a cache line, as an engine's memory does and NumPy's does not."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


class Arrays:
    """NumPy, on the host."""

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return aligned_empty(shape, dtype)

    def adopt(self, array: HostArray) -> Array:
        return array

    def from_tensor(self, tensor: Any) -> Array:
        """One of PyTorch's, on the same device."""
        return tensor.float().numpy()

    def fp64(self, array: Array) -> Array:
        return np.asarray(array, np.float64)

    def exp(self, array: Array) -> Array:
        return np.exp(array)

    def tanh(self, array: Array) -> Array:
        return np.tanh(array)

    def full(self, shape: tuple[int, ...], value: float, dtype: np.dtype[Any]) -> Array:
        array = self.empty(shape, dtype)
        array[...] = value
        return array


NUMPY = Arrays()
