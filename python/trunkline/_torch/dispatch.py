"""When a call may skip PyTorch's dispatcher, which takes longer than a small kernel."""

from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C


def _key_set(*names: str) -> int:
    first, *others = (_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in names)
    for other in others:
        first |= other
    return int(first.raw_repr())


_PLAIN_THREAD = _key_set("BackendSelect", "ADInplaceOrView")
_PLAIN_TENSORS = {
    _key_set(device, "ADInplaceOrView", f"Autograd{device}", f"Autocast{device}")
    for device in ("CPU", "CUDA")
}


def can_bypass(*tensors: Tensor | None) -> bool:
    """Whether the dispatcher would do nothing but run autograd and the kernel.

    All that wants to see an operator adds a key to the thread or to a tensor: a tracer, a mode such
    as selective checkpointing's, vmap, a fake tensor or another wrapper.
    """
    if torch.compiler.is_compiling():
        return False
    if _C._dispatch_tls_local_include_set().raw_repr() != _PLAIN_THREAD:
        return False
    for tensor in tensors:
        if tensor is not None and _C._dispatch_keys(tensor).raw_repr() not in _PLAIN_TENSORS:
            return False
    return True
