"""Keeps V a view of K on its way through torch.compile.

Inductor promises an operator the strides of its arguments, but not that they share memory: of a
tensor that the graph computes, it may give each view a buffer of its own. So the compiler gets only
K and an empty token for V's width, and the kernel takes the view anew.
"""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true


def hide_view(k: Tensor, v: Tensor) -> Tensor:
    """A token if v is the first columns of k, and otherwise v.

    For the decomposition of an operator. There, two inputs of the graph never seem to share memory,
    so the answer holds for every call of that graph.
    """
    shares_memory = torch._C._is_alias_of(k, v)  # type: ignore[attr-defined]
    if not shares_memory or k.ndim == 0 or (k.ndim, k.dtype) != (v.ndim, v.dtype):
        return v
    alike = all(statically_known_true(a == b) for a, b in zip(_rows(k), _rows(v), strict=True))
    if alike and v.shape[-1] <= k.shape[-1]:
        return k.new_empty((0, v.shape[-1]), dtype=torch.bool)
    return v


def restore_view(k: Tensor, v: Tensor) -> Tensor:
    is_token = v.dtype == torch.bool and v.shape[:-1] == (0,)
    return k[..., : v.shape[-1]] if is_token else v


def _rows(tensor: Tensor) -> list[object]:
    """Where each row starts. The stride of a dimension of one is arbitrary."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    strides = [0 if statically_known_true(size == 1) else stride for size, stride in steps]
    return [tensor.storage_offset(), *tensor.shape[:-1], *strides]
