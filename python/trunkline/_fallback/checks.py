"""The checks that the extension cannot make, since it never sees these tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trunkline._arguments import Group
from trunkline._arrays import refuse_gradients
from trunkline._fallback.caches import is_first_columns

FLOATS = torch.float32, torch.float16, torch.bfloat16


def refusal(what: str, remedy: str) -> ValueError:
    return ValueError(f"{what} is not covered by the fallback to PyTorch's operations. {remedy}")


def refuse_given(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise refusal(name, "Leave it out.")


def refuse_rotary(rotary: Group) -> None:
    refuse_given(rotary_cos=rotary[0], rotary_sin=rotary[1], positions=rotary[3])


def refuse_scales(**scales: object) -> None:
    for name, scale in scales.items():
        if not isinstance(scale, int | float) or scale != 1:
            refuse_given(**{name: scale})


def refuse_capture(device: torch.device) -> None:
    """A graph would go on replaying the operations of one batch after the plan has changed."""
    is_capturing = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    if is_capturing is not None and is_capturing():
        raise refusal("capture in a graph", "Make the call outside the capture.")


def require(
    name: str,
    tensor: object,
    device: torch.device,
    shape: Sequence[int] | None = None,
    dtypes: Sequence[torch.dtype] = FLOATS,
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is of type {type(tensor).__name__}. Pass a tensor on {device}.")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}. Move it to {device}, with the others.")
    if tensor.dtype not in dtypes:
        choices = " or ".join(map(str, dict.fromkeys(dtypes)))
        raise TypeError(f"{name} has dtype {tensor.dtype}. On {device}, convert it to {choices}.")
    if shape is not None and tensor.shape != tuple(shape):
        raise ValueError(f"{name} has shape {list(tensor.shape)}. Give it {list(shape)}.")
    refuse_gradients((name,), (tensor,))


def require_rank(name: str, tensor: Tensor, *axes: str) -> None:
    if tensor.ndim != len(axes):
        raise ValueError(f"{name} has shape {list(tensor.shape)}. Give it [{', '.join(axes)}].")


def is_latent(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor) -> bool:
    """Whether writing k writes v too."""
    if not is_first_columns(v_cache, k_cache):
        return False
    if v.numel() and not is_first_columns(v, k):
        raise ValueError("v_cache is a view of k_cache, but v is none of k. Pass k[..., :v_dim].")
    return True
