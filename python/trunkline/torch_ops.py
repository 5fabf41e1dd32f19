"""The calls as PyTorch operators, `torch.ops.trunkline.*`. Importing this module registers them.

The public calls come here by themselves while PyTorch traces them. Eager calls never do, since the
dispatcher takes longer than a small call.

Every operator writes into tensors that it is given and returns nothing. The results are allocated
by traced code, as eager code allocates them, so their shapes, strides and dtypes cannot differ.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import Tensor

from trunkline import _arguments, _core, _handles
from trunkline._arrays import Array, mark_written, refuse_gradient
from trunkline._latent_views import hide_view, restore_view
from trunkline._pooled_inputs import pin_offsets

__all__: list[str] = []

if torch.__version__ < "2.6":
    raise ImportError(
        f"PyTorch is {torch.__version__}, whose compiler loses an operator's writes to views. "
        "Install 2.6 or later, or call trunkline outside torch.compile."
    )

_Group = tuple[Any, ...]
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


# The groups of `_arguments`, in a schema's words. An operator takes their members one by one.
_INPUTS = "Tensor q", "Tensor k_cache", "Tensor v_cache", "Tensor? q_rope", "Tensor? k_rope_cache"
_BATCH = "Tensor block_table", "Tensor seq_lens", "Tensor? cu_seqlens_q", "Tensor? page_indptr"
_OUTPUTS = "Tensor(o!) out", "Tensor(l!)? lse"
_RUN_OPTIONS = ("float? scale",)
_PLAN_OPTIONS = (
    "bool share",
    "bool causal",
    "SymInt[] window",
    "SymInt num_splits",
    "bool batch_invariant",
    "SymInt sm_margin",
)
_NEW_TOKENS = "Tensor k", "Tensor v"
_WRITTEN_CACHES = "Tensor(k!) k_cache", "Tensor(v!) v_cache"
# Both of a plan's operators claim to write to its handle. That chains them, each to the one before,
# so that the compiler can neither reorder, merge nor drop them.
_HANDLE = "Tensor(h!) handle"

_INPUT_NAMES = tuple(parameter.split()[-1] for parameter in _INPUTS)


def _operator(
    name: str, *parameters: str | tuple[str, ...], tags: tuple[torch.Tag, ...] = ()
) -> Callable[[_Kernel], _Kernel]:
    """The kernel gets one argument for each of `parameters`: a value, or a group's tuple."""
    schema = ", ".join(each if isinstance(each, str) else ", ".join(each) for each in parameters)

    def register(kernel: _Kernel) -> _Kernel:
        def regroup(*arguments: object) -> None:
            rest = iter(arguments)
            kernel(
                *[
                    next(rest) if isinstance(each, str) else tuple(islice(rest, len(each)))
                    for each in parameters
                ]
            )

        all_tags = (torch.Tag.pt2_compliant_tag, *_KEEP_STRIDES, *tags)
        torch.library.define(f"trunkline::{name}", f"({schema}) -> ()", lib=_library, tags=all_tags)
        torch.library.impl(f"trunkline::{name}", ("cpu", "cuda"), regroup, lib=_library)
        torch.library.register_fake(f"trunkline::{name}", lambda *_: None, lib=_library)
        return kernel

    return register


torch.library.define("trunkline::_hide_view", "(Tensor k, Tensor(v) v) -> Tensor(v)", lib=_library)
torch.library.impl("trunkline::_hide_view", "CompositeImplicitAutograd", hide_view, lib=_library)


def _inputs(q: Tensor, k_cache: Tensor, v_cache: Tensor, *others: Tensor | None) -> _Group:
    return _arguments.inputs(q, k_cache, restore_view(k_cache, v_cache), *others)


def _mark_written(tensors: _Group) -> None:
    for tensor in tensors:
        if tensor is not None:
            mark_written(tensor)


@_operator(
    "paged_attention",
    _INPUTS,
    _BATCH,
    _OUTPUTS,
    _RUN_OPTIONS,
    _PLAN_OPTIONS,
    "Tensor(w!)? workspace",
)
def _paged_attention_kernel(
    layer: _Group,
    batch: _Group,
    results: _Group,
    run_options: _Group,
    plan_options: _Group,
    workspace: Tensor | None,
) -> None:
    options: _Group = *plan_options, None, workspace
    _core.paged_attention(
        _inputs(*layer),
        _arguments.batch(*batch),
        _arguments.outputs(*results),
        _arguments.plan_options(*options),
        run_options,
        _arguments.stream(layer[0]),
    )
    _mark_written(results)


@_operator("run", _HANDLE, _INPUTS, _OUTPUTS, _RUN_OPTIONS, tags=_NEVER_RECORD)
def _run_kernel(handle: Tensor, layer: _Group, results: _Group, options: _Group) -> None:
    entry = _handles.find(handle)
    entry.plan.run(_inputs(*layer), _arguments.outputs(*results), options, entry.stream())
    _mark_written(results)


@_operator("update", _HANDLE, _BATCH, tags=_NEVER_RECORD)
def _update_kernel(handle: Tensor, batch: _Group) -> None:
    entry = _handles.find(handle)
    entry.plan.update(_arguments.batch(*batch), entry.stream())


@_operator("merge", "Tensor outs", "Tensor lses", _OUTPUTS)
def _merge_kernel(outs: Tensor, lses: Tensor, results: _Group) -> None:
    _core.merge(_arguments.parts(outs, lses), _arguments.outputs(*results), _arguments.stream(outs))
    _mark_written(results)


def _append(new: _Group, caches: _Group, slots: Tensor) -> None:
    arrays = new[0], restore_view(*new), caches[0], restore_view(*caches), slots
    _core.append(_arguments.appended(*arrays), _arguments.stream(caches[0]))


@_operator("append", _NEW_TOKENS, _WRITTEN_CACHES, "Tensor slots")
def _append_kernel(new: _Group, caches: _Group, slots: Tensor) -> None:
    _append(new, caches, slots)
    _mark_written(caches)


@_operator("_fence", _WRITTEN_CACHES, "Tensor? after")
def _fence_kernel(caches: _Group, after: Tensor | None) -> None:
    pass


@_operator(
    "_append_unseen",
    _NEW_TOKENS,
    ("Tensor k_cache", "Tensor v_cache"),
    "Tensor slots",
    "Tensor(d!) done",
)
def _append_unseen_kernel(new: _Group, caches: _Group, slots: Tensor, done: Tensor) -> None:
    _append(new, caches, slots)


def _append_between_fences(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor
) -> None:
    """What the compiler turns `append` into, since caches are often views.

    PyTorch rebuilds a view that an operator writes to from its storage offset, and gets that wrong
    if the offset is symbolic or differs from the traced call's. Views that are only read are right.
    So the write claims only to read, between two fences that claim to write. The first gives it
    memory that no earlier reader still needs, and later readers wait for the second.
    """
    v, v_cache = hide_view(k, v), hide_view(k_cache, v_cache)
    # Not the views, which aot_eager would rebuild in a copy of their base that lacks its offset.
    bases = [cache if cache._base is None else cache._base for cache in (k_cache, v_cache)]
    done = k_cache.new_empty(1)
    torch.ops.trunkline._fence(*bases, None)
    torch.ops.trunkline._append_unseen(k, v, k_cache, v_cache, slots, done)
    torch.ops.trunkline._fence(*bases, done)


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
    call: Callable[[_Group, Tensor, Tensor | None], None],
    layer: _Group,
    out: Tensor | None,
    return_lse: bool,
) -> Any:
    q, k_cache, v_cache, *others = layer
    _refuse_gradients(**{name: layer[i] for i, name in enumerate(_INPUT_NAMES)}, out=out)
    inputs = q, k_cache, torch.ops.trunkline._hide_view(k_cache, v_cache), *others
    return _with_outputs(
        partial(call, inputs), q, q.shape[:2] + v_cache.shape[-1:], out, return_lse
    )


def paged_attention(
    layer: _Group,
    batch: Sequence[Array | None],
    plan_options: _Group,
    workspace: Tensor | None,
    run_options: _Group,
    out: Tensor | None,
    return_lse: bool,
) -> Any:
    tables = [_indices(array) for array in batch]
    scratch = None if workspace is None else _stand_in(workspace)

    def call(inputs: _Group, result: Tensor, lse: Array) -> None:
        torch.ops.trunkline.paged_attention(
            *inputs, *tables, result, lse, *run_options, *plan_options, scratch
        )

    return _attend(call, layer, out, return_lse)


def run(
    handle: Tensor, layer: _Group, options: _Group, out: Tensor | None, return_lse: bool
) -> Any:
    def call(inputs: _Group, result: Tensor, lse: Array) -> None:
        torch.ops.trunkline.run(handle, *inputs, result, lse, *options)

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
