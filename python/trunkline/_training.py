"""What `attention` takes from PyTorch's state: autocast, and a key for dropout."""

import sys

from trunkline._arguments import Group
from trunkline._arrays import Array
from trunkline._tracing import is_tensor


def autocast(layer: Group) -> Group:
    """As PyTorch casts the arguments of its own attention, except that FP8 stays as it is."""
    torch = sys.modules.get("torch")
    if torch is None or not torch._C._is_any_autocast_enabled() or not is_tensor(layer[0]):
        return layer
    device = layer[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return layer
    dtype, floats = torch.get_autocast_dtype(device), (torch.float32, torch.float16, torch.bfloat16)
    q, k, v, *rope = [x.to(dtype) if is_tensor(x) and x.dtype in floats else x for x in layer]
    return q, k, k if layer[2] is layer[1] else v, *rope


def draw_key(q: Array) -> Array:
    """On q's device, where each replay of a graph draws anew and checkpointing draws the same."""
    if not is_tensor(q):
        raise ValueError(
            "dropout needs a dropout_key, since only a PyTorch tensor brings a generator. Pass "
            "(seed, offset), with another offset for each call."
        )
    return sys.modules["torch"].randint(2**62, (2,), device=q.device)
