"""Keeps torch.compile from writing into the wrong part of a pool.

If a graph writes to an input that overlaps another, PyTorch replaces both by their pool, at the
offsets of the traced call. It checks those offsets neither when it reuses the graph nor when it
finds one on disk, so every layer's tokens would go to one layer. No public API reaches this.
"""

from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch._dynamo.variables import TensorVariable


def pin_offsets(cache: Tensor) -> None:
    """For traced code that is about to write to `cache`."""
    comptime(_pin_offsets)


def _pin_offsets(tracing: Any) -> None:
    translator = tracing._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    cache = tracing.get_local("cache").as_fake()
    inputs = [
        (variable, fake)
        for variable in translator.output.input_source_to_var.values()
        if isinstance(variable, TensorVariable)
        and (fake := variable.as_proxy().node.meta["example_value"]).layout == torch.strided
        and fake.untyped_storage() is cache.untyped_storage()
    ]
    if len(inputs) < 2:
        return
    if not hasattr(TensorVariable, "method_storage_offset"):
        raise RuntimeError(
            f"k_cache and v_cache come from several views of one pool, which PyTorch "
            f"{torch.__version__} may confuse with other views of it. Pass the pool to the "
            "compiled function, and split it there."
        )
    overlapping = [(variable, fake) for variable, fake in inputs if _overlap(fake, cache)]
    if len(overlapping) < 2:
        return
    for variable, fake in overlapping:
        # It installs a guard, unless the offset is symbolic and so an input itself.
        if variable.method_storage_offset(translator) is not None:
            place = f"at {fake.storage_offset()} in {getattr(fake._base, 'shape', None)}"
            tracing.graph().call_function(torch._assert, (True, place))  # for the key on disk


def _overlap(a: Tensor, b: Tensor) -> bool:
    return bool(a.storage_offset() <= _last(b) and b.storage_offset() <= _last(a))


def _last(tensor: Tensor) -> Any:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps)
