"""What `attention` takes from PyTorch's state: autocast, and a key for dropout."""

import sys

from trunkline._arguments import Group
from trunkline._arrays import Array
from trunkline._routing import is_tensor

MAX_HEAD_DIM = 256  # of the backward pass, and on a GPU of all but a latent


def is_autocast(q: Array) -> bool:
    """Whether autocast is on for q's device."""
    torch = sys.modules.get("torch")
    if torch is None or not torch._C._is_any_autocast_enabled() or not is_tensor(q):
        return False
    return not q.is_meta and torch.is_autocast_enabled(q.device.type)


def autocast(layer: Group, out: Array | None) -> Group:
    """As PyTorch casts the arguments of its own attention, except that FP8 stays as it is.

    PyTorch too leaves a call with `out` alone. A wide latent's V would cease to be a view of K.
    """
    q, k, v, _, _ = layer
    if out is not None or not is_autocast(q):
        return layer
    if is_tensor(k) and k.ndim and k.shape[-1] > MAX_HEAD_DIM:
        return layer
    torch = sys.modules["torch"]
    dtype = torch.get_autocast_dtype(q.device.type)
    floats = torch.float32, torch.float16, torch.bfloat16
    cast = [x.to(dtype) if is_tensor(x) and x.dtype in floats else x for x in layer]
    if v is k:
        cast[2] = cast[1]
    return tuple(cast)


def draw_key(q: Array) -> Array:
    """On q's device, where each replay of a graph draws anew and checkpointing draws the same."""
    if not is_tensor(q):
        raise ValueError(
            "dropout needs a dropout_key, since only a PyTorch tensor brings a generator. Pass "
            "(seed, offset), with another offset for each call."
        )
    return sys.modules["torch"].randint(2**62, (2,), device=q.device)
