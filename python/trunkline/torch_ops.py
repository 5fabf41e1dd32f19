"""The calls as PyTorch operators, `torch.ops.trunkline.*`. Importing this module registers them.

The public calls come here by themselves while PyTorch traces them. Eager calls never do, since the
dispatcher takes longer than a small call.

Every operator writes into tensors that it is given and returns nothing. The results are allocated
by traced code, as eager code allocates them, so their shapes, strides and dtypes cannot differ.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, List, TypeVar  # noqa: UP035

import torch
from torch import Tensor

from trunkline import _arguments, _core, _handles
from trunkline._arrays import Array, mark_written, refuse_gradient
from trunkline._pooled_inputs import pin_offsets

__all__: list[str] = []

if torch.__version__ < "2.6":
    raise ImportError(
        f"PyTorch is {torch.__version__}, whose compiler loses an operator's writes to views. "
        "Install 2.6 or later, or call trunkline outside torch.compile."
    )

_Layer = tuple[Tensor, Tensor, Tensor]
_Kernel = TypeVar("_Kernel", bound=Callable[..., None])

_library = torch.library.Library("trunkline", "DEF")  # type: ignore[no-untyped-call]


def _tags(*names: str) -> tuple[torch.Tag, ...]:
    """Those that this version of PyTorch has."""
    return tuple(getattr(torch.Tag, name) for name in names if hasattr(torch.Tag, name))


# Otherwise Inductor may choose a layout whose last dimension is not contiguous.
_KEEP_STRIDES = _tags("needs_exact_strides", "needs_fixed_stride_order")[:1]
# A replay runs no host code, so it would use the plan that was recorded, whichever one is passed.
# Versions without the tag record no graph that has a CPU input, which a handle is.
_NEVER_RECORD = _tags("cudagraph_unsafe")


def _operator(
    name: str, writes: Sequence[str], tags: tuple[torch.Tag, ...] = ()
) -> Callable[[_Kernel], _Kernel]:
    def register(kernel: _Kernel) -> _Kernel:
        schema = torch.library.infer_schema(kernel, mutates_args=writes)
        all_tags = (torch.Tag.pt2_compliant_tag, *_KEEP_STRIDES, *tags)
        torch.library.define(f"trunkline::{name}", schema, lib=_library, tags=all_tags)
        torch.library.impl(f"trunkline::{name}", ("cpu", "cuda"), kernel, lib=_library)
        torch.library.register_fake(f"trunkline::{name}", lambda *_: None, lib=_library)
        return kernel

    return register


def _mark_written(*tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None:
            mark_written(tensor)


@_operator("paged_attention", writes=["out", "lse", "workspace"])
def _paged_attention_kernel(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None,
    page_indptr: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    scale: float | None,
    share: bool,
    causal: bool,
    window: List[int],  # noqa: UP006 (the only spelling that PyTorch 2.6 reads)
    num_splits: int,
    batch_invariant: bool,
    sm_margin: int,
    workspace: Tensor | None,
) -> None:
    _core.paged_attention(
        _arguments.inputs(q, k_cache, v_cache),
        _arguments.batch(block_table, seq_lens, cu_seqlens_q, page_indptr),
        _arguments.outputs(out, lse),
        _arguments.plan_options(
            share, causal, window, num_splits, batch_invariant, sm_margin, None, workspace
        ),
        scale,
        _arguments.stream(q),
    )
    _mark_written(out, lse)


# Both of a plan's operators claim to write to its handle. That chains them, each to the one before,
# so that the compiler can neither reorder, merge nor drop them.
@_operator("run", writes=["handle", "out", "lse"], tags=_NEVER_RECORD)
def _run_kernel(
    handle: Tensor,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
    lse: Tensor | None,
    scale: float | None,
) -> None:
    entry, inputs = _handles.find(handle), _arguments.inputs(q, k_cache, v_cache)
    entry.plan.run(inputs, _arguments.outputs(out, lse), scale, entry.stream())
    _mark_written(out, lse)


@_operator("update", writes=["handle"], tags=_NEVER_RECORD)
def _update_kernel(
    handle: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None,
    page_indptr: Tensor | None,
) -> None:
    entry = _handles.find(handle)
    batch = _arguments.batch(block_table, seq_lens, cu_seqlens_q, page_indptr)
    entry.plan.update(batch, entry.stream())


@_operator("merge", writes=["out", "lse"])
def _merge_kernel(outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor) -> None:
    _core.merge(_arguments.parts(outs, lses), _arguments.outputs(out, lse), _arguments.stream(outs))
    _mark_written(out, lse)


def _append(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    _core.append(_arguments.appended(k, v, k_cache, v_cache, slots), _arguments.stream(k_cache))


@_operator("append", writes=["k_cache", "v_cache"])
def _append_kernel(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    _append(k, v, k_cache, v_cache, slots)
    _mark_written(k_cache, v_cache)


@_operator("_fence", writes=["k_cache", "v_cache"])
def _fence_kernel(k_cache: Tensor, v_cache: Tensor, after: Tensor | None) -> None:
    pass


@_operator("_append_unseen", writes=["done"])
def _append_unseen_kernel(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, done: Tensor
) -> None:
    _append(k, v, k_cache, v_cache, slots)


def _append_between_fences(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor
) -> None:
    """What the compiler turns `append` into, since caches are often views.

    PyTorch rebuilds a view that an operator writes to from its storage offset, and gets that wrong
    if the offset is symbolic or differs from the traced call's. Views that are only read are right.
    So the write claims only to read, between two fences that claim to write. The first gives it
    memory that no earlier reader still needs, and later readers wait for the second.
    """
    done = k_cache.new_empty(1)
    torch.ops.trunkline._fence(k_cache, v_cache, None)
    torch.ops.trunkline._append_unseen(k, v, k_cache, v_cache, slots, done)
    torch.ops.trunkline._fence(k_cache, v_cache, done)


torch.library.impl(
    "trunkline::append", "CompositeImplicitAutograd", _append_between_fences, lib=_library
)


# What PyTorch traces in place of each public call.


def _refuse_gradients(**tensors: Tensor | None) -> None:
    """A compiled graph runs with grad mode off, where the kernel's own check would pass."""
    for name, tensor in tensors.items():
        if tensor is not None and tensor.requires_grad:
            refuse_gradient(torch, name)


def _indices(indices: Array | None) -> Tensor | None:
    if indices is None or isinstance(indices, Tensor):
        return indices
    tensor = torch.as_tensor(indices, device="cpu")
    return tensor if tensor.numel() else tensor.long()


def _stand_in(tensor: Tensor) -> Tensor:
    """For an operator to write to in place of a caller's tensor, which may be a view."""
    return tensor.new_empty(tensor.shape)


def _with_outputs(
    call: Callable[[Tensor, Tensor | None], None],
    like: Tensor,
    shape: Sequence[int],
    out: Tensor | None,
    return_lse: bool,
) -> Any:
    result = like.new_empty(shape) if out is None else _stand_in(out)
    lse = like.new_empty(shape[:2], dtype=torch.float32) if return_lse else None
    call(result, lse)
    if out is not None:
        result = out.copy_(result)
    return (result, lse) if return_lse else result


def _attend(
    call: Callable[[Tensor, Tensor | None], None],
    layer: _Layer,
    out: Tensor | None,
    return_lse: bool,
) -> Any:
    q, k_cache, v_cache = layer
    _refuse_gradients(q=q, k_cache=k_cache, v_cache=v_cache, out=out)
    return _with_outputs(call, q, q.shape[:2] + v_cache.shape[-1:], out, return_lse)


def paged_attention(
    layer: _Layer,
    batch: Sequence[Array | None],
    options: Sequence[object],
    workspace: Tensor | None,
    scale: float | None,
    out: Tensor | None,
    return_lse: bool,
) -> Any:
    tables = [_indices(array) for array in batch]
    scratch = None if workspace is None else _stand_in(workspace)

    def call(result: Tensor, lse: Array) -> None:
        torch.ops.trunkline.paged_attention(*layer, *tables, result, lse, scale, *options, scratch)

    return _attend(call, layer, out, return_lse)


def run(
    handle: Tensor, layer: _Layer, scale: float | None, out: Tensor | None, return_lse: bool
) -> Any:
    def call(result: Tensor, lse: Array) -> None:
        torch.ops.trunkline.run(handle, *layer, result, lse, scale)

    return _attend(call, layer, out, return_lse)


def update(handle: Tensor, batch: Sequence[Array | None]) -> None:
    torch.ops.trunkline.update(handle, *[_indices(array) for array in batch])


def merge(outs: Tensor, lses: Tensor, out: Tensor | None) -> Any:
    def call(result: Tensor, lse: Array) -> None:
        torch.ops.trunkline.merge(outs, lses, result, lse)

    _refuse_gradients(outs=outs, lses=lses, out=out)
    return _with_outputs(call, outs, outs.shape[1:], out, return_lse=True)


def append(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Array) -> None:
    _refuse_gradients(k=k, v=v, k_cache=k_cache, v_cache=v_cache)
    pin_offsets(k_cache)
    pin_offsets(v_cache)
    torch.ops.trunkline.append(k, v, k_cache, v_cache, _indices(slots))


_WHY_OUTSIDE = {
    "reason": "trunkline cannot make or inspect a plan inside a graph. Call tl.plan outside the "
    "compiled function and pass the plan in; plan.update and plan.run compile."
}
_disable: Any = torch.compiler.disable


@_disable(**(_WHY_OUTSIDE if "reason" in inspect.signature(_disable).parameters else {}))  # type: ignore[untyped-decorator]
def call_outside_the_graph(function: Callable[..., Any], *arguments: object) -> Any:
    return function(*arguments)
