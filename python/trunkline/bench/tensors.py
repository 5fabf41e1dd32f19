"""A case's arrays as PyTorch's tensors, and its backward pass through autograd."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trunkline.bench.arrays import Array, Arrays, HostArray


def as_tensor(array: Array) -> Tensor:
    """Goes by way of bytes, since PyTorch does not know NumPy's bfloat16."""
    if isinstance(array, Tensor):
        return array
    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))


class TorchArrays(Arrays):
    """Keeps a case on the GPU, where filling and checking gigabytes takes no time to speak of."""

    def __init__(self, device: str) -> None:
        self._device = device

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return torch.empty(shape, dtype=getattr(torch, dtype.name), device=self._device)

    def adopt(self, array: HostArray) -> Array:
        return as_tensor(array).to(self._device)

    def from_tensor(self, tensor: Any) -> Array:
        return tensor

    def fp64(self, array: Array) -> Array:
        return array.double()

    def exp(self, array: Array) -> Array:
        return array.exp()

    def tanh(self, array: Array) -> Array:
        return array.tanh()


def with_backward(
    forward: Callable[[], Tensor], inputs: list[Tensor], d_out: Tensor, times_forward: bool
) -> Callable[[], tuple[Tensor, ...]]:
    out = forward()
    d_out = d_out.view(out.shape)
    if times_forward:
        return lambda: torch.autograd.grad(forward(), inputs, d_out)
    return partial(torch.autograd.grad, out, inputs, d_out, retain_graph=True)
