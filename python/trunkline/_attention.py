"""The public calls. They convert and allocate; the C++ API checks."""

import sys
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

from trunkline import _arguments, _core
from trunkline._arrays import KINDS, Array, mark_written
from trunkline._handles import make_handle

_Capacity: TypeAlias = tuple[int, int] | tuple[int, int, int]
_Result = TypeVar("_Result")


def _is_traced() -> bool:
    """Whether torch.compile or torch.export is recording this call."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_compiling()


def _is_tensor(array: Array) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def _torch_ops() -> Any:
    from trunkline import torch_ops  # which imports PyTorch

    return torch_ops


def _untraced(function: Callable[..., _Result], *arguments: object) -> _Result:
    """For calls that no operator stands for. torch.compile breaks its graph around them."""
    if _is_traced():
        return cast(_Result, _torch_ops().call_outside_the_graph(function, *arguments))
    return function(*arguments)


def _out_shape(q: Array, v_cache: Array) -> tuple[int, ...]:
    return KINDS[type(q)].shape("q", q)[:2] + KINDS[type(v_cache)].shape("v_cache", v_cache)[-1:]


def _with_outputs(
    call: Callable[[_arguments.Group], None],
    name: str,
    like: Array,
    shape: tuple[int, ...],
    out: Array | None,
    return_lse: bool,
) -> Array:
    """Allocates the results that the caller did not bring, as `like`, and has `call` fill them."""
    kind = KINDS[type(like)]
    result = kind.empty(name, like, shape, float32=False) if out is None else out
    lse = kind.empty(name, like, shape[:2], float32=True) if return_lse else None
    call(_arguments.outputs(result, lse))
    if out is None:
        result = kind.finish(like, result)
    else:
        mark_written(out)
    return (result, kind.finish(like, lse)) if return_lse else result


def paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    block_table: Array,
    seq_lens: Array,
    *,
    q_rope: Array | None = None,
    k_rope_cache: Array | None = None,
    cu_seqlens_q: Array | None = None,
    page_indptr: Array | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: tuple[int, int] = (-1, -1),
    share: bool = True,
    num_splits: int = 0,
    batch_invariant: bool = False,
    sm_margin: int = 0,
    workspace: Array | None = None,
    out: Array | None = None,
    return_lse: bool = False,
) -> Array:
    """Exact attention over a paged cache, reading the pages that requests share only once.

    This plans and runs. To plan once for all layers of a step, use `plan`.

    Args:
        q: [tokens, q_heads, qk_dim].
        k_cache: [pages, page_size, kv_heads, qk_dim]. Any strides work without a copy, if the
            last dimension is contiguous.
        v_cache: [pages, page_size, kv_heads, v_dim]. For latent attention (MLA), the view
            `k_cache[..., :v_dim]`; each row is then read once.
        block_table: [batch, max_pages], int32 or int64. Entries that no query sees are ignored.
        seq_lens: [batch], including the query tokens, which are the last of their sequence.
        q_rope: [tokens, q_heads, rope_dim], for MLA whose rotary part lies apart. A score is then
            q.k + q_rope.k_rope, and `v_cache` must be `k_cache` itself.
        k_rope_cache: [pages, page_size, kv_heads, rope_dim]. Give it with `q_rope`.
        cu_seqlens_q: [batch + 1], where each request's tokens start in q. None: one token each.
        page_indptr: [batch + 1]. With it, `block_table` is a vector, and request i's pages are
            its entries from page_indptr[i] up to page_indptr[i + 1] (CSR).
        scale: Multiplies the scores. None: 1 / sqrt(qk_dim + rope_dim).
        causal: Whether a query is kept from seeing later tokens.
        window: A query at position p sees keys p - left to p + right. -1 is no bound.
        share: False reads every request's pages separately.
        num_splits: Cuts every KV range into this many parts. 0 leaves it to the planner.
        batch_invariant: A query's bits then depend on nothing but its own q and the K and V that
            it sees: not on the rest of the batch, nor on threads or SMs.
        sm_margin: SMs to leave to other kernels. The CPU ignores it.
        workspace: Scratch memory on q's device: a contiguous array of any dtype, of
            `workspace_bytes` or more. None: trunkline's own.
        out: Where to write the result, in q's dtype or float32. It may be q itself.
        return_lse: Also return the log-sum-exp: float32 [tokens, q_heads], in natural log.

    Returns:
        out [tokens, q_heads, v_dim], or (out, lse), as q's kind of array. A query that sees no
        key gives zeros and -inf.

    Raises:
        ValueError, TypeError: For a bad argument. Nothing has been written. A bad length, page id
            or offset that lies on a GPU cannot raise: its rows come out NaN.
    """
    layer = q, k_cache, v_cache, q_rope, k_rope_cache
    tables = block_table, seq_lens, cu_seqlens_q, page_indptr
    choices = share, causal, window, num_splits, batch_invariant, sm_margin
    run_options = (scale,)
    if _is_traced() and _is_tensor(q):
        return _torch_ops().paged_attention(
            layer, tables, choices, workspace, run_options, out, return_lse
        )
    inputs, batch = _arguments.inputs(*layer), _arguments.batch(*tables)
    options = _arguments.plan_options(*choices, None, workspace)

    def call(outputs: _arguments.Group) -> None:
        _core.paged_attention(inputs, batch, outputs, options, run_options, _arguments.stream(q))

    return _with_outputs(call, "q", q, _out_shape(q, v_cache), out, return_lse)


class Plan:
    """The schedule of one step, made by `plan`. Printing it shows the sharing that it found."""

    def __init__(self, core: _core.Plan, stream: Callable[[], int], handle: Array | None) -> None:
        self._core = core
        self._stream = stream
        self._handle = handle

    def run(
        self,
        q: Array,
        k_cache: Array,
        v_cache: Array,
        *,
        q_rope: Array | None = None,
        k_rope_cache: Array | None = None,
        scale: float | None = None,
        out: Array | None = None,
        return_lse: bool = False,
    ) -> Array:
        """Attention for one layer. Arguments and result are as in `paged_attention`."""
        layer, options = (q, k_cache, v_cache, q_rope, k_rope_cache), (scale,)
        if self._handle is not None and _is_traced() and _is_tensor(q):
            return _torch_ops().run(self._handle, layer, options, out, return_lse)
        inputs = _arguments.inputs(*layer)
        if out is not None and not return_lse:  # an engine's call for each layer, so kept short
            self._core.run(inputs, _arguments.outputs(out, None), options, self._stream())
            KINDS[type(out)].mark_written(out)
            return out

        def call(outputs: _arguments.Group) -> None:
            self._core.run(inputs, outputs, options, self._stream())

        return _with_outputs(call, "q", q, _out_shape(q, v_cache), out, return_lse)

    def update(
        self,
        block_table: Array,
        seq_lens: Array,
        *,
        cu_seqlens_q: Array | None = None,
        page_indptr: Array | None = None,
    ) -> None:
        """Plans another batch in place. After an error the old one stays planned.

        With a `capacity` and a batch on the GPU, this allocates nothing and waits for nothing.
        Without a `capacity`, the plan grows as needed until a CUDA graph captures it.
        """
        if self._handle is not None and _is_traced():
            _torch_ops().update(self._handle, (block_table, seq_lens, cu_seqlens_q, page_indptr))
            return
        batch = _arguments.batch(block_table, seq_lens, cu_seqlens_q, page_indptr)
        self._core.update(batch, self._stream())

    def check(self) -> None:
        """Raises ValueError for the first bad value of a batch that lay on the GPU. Waits for it.

        Such a value turns its rows to NaN. On the host it would have raised at once.
        """
        _untraced(self._ask, "check")

    @property
    def stats(self) -> _core.PlanStats:
        """KV bytes read and saved, and how the work is cut. Waits for the GPU."""
        return cast(_core.PlanStats, _untraced(self._ask, "stats"))

    def __repr__(self) -> str:
        return cast(str, _untraced(self._ask, "describe"))

    def _ask(self, question: str) -> object:
        return getattr(self._core, question)(self._stream())


def plan(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    block_table: Array,
    seq_lens: Array,
    *,
    q_rope: Array | None = None,
    k_rope_cache: Array | None = None,
    cu_seqlens_q: Array | None = None,
    page_indptr: Array | None = None,
    causal: bool = True,
    window: tuple[int, int] = (-1, -1),
    share: bool = True,
    num_splits: int = 0,
    batch_invariant: bool = False,
    sm_margin: int = 0,
    capacity: _Capacity | None = None,
    workspace: Array | None = None,
) -> Plan:
    """Finds the sharing in a batch and schedules it, once for all layers with the same mask.

    Of q and the caches, only the shapes, dtypes and device are read, and whether V is a view of K.
    The plan keeps its own copy of the table. The arguments are as in `paged_attention`, and:

    Args:
        capacity: The largest batch that the plan is to take, as (requests, query tokens) or
            (requests, query tokens, max_pages). For CSR, max_pages is the average per request.
            With a capacity, q may be padded past the end of `cu_seqlens_q`.
        workspace: The plan keeps it alive. It holds nothing between runs, so plans that never
            run at the same time may share it.
    """
    layer = q, k_cache, v_cache, q_rope, k_rope_cache
    tables = block_table, seq_lens, cu_seqlens_q, page_indptr
    options = share, causal, window, num_splits, batch_invariant, sm_margin, capacity, workspace
    return _untraced(_make_plan, layer, tables, options)


def _make_plan(layer: tuple[Array, ...], tables: tuple[Any, ...], options: tuple[Any, ...]) -> Plan:
    q = layer[0]
    stream = KINDS[type(q)].stream_getter(q)
    inputs, batch = _arguments.inputs(*layer), _arguments.batch(*tables)
    core = _core.Plan(inputs, batch, _arguments.plan_options(*options), stream())
    # Traced code cannot make a handle, so any plan that it may meet gets one now.
    handle = make_handle(sys.modules["torch"], core, stream) if _is_tensor(q) else None
    return Plan(core, stream, handle)


def workspace_bytes(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    block_table: Array,
    seq_lens: Array,
    *,
    q_rope: Array | None = None,
    k_rope_cache: Array | None = None,
    cu_seqlens_q: Array | None = None,
    page_indptr: Array | None = None,
    causal: bool = True,
    window: tuple[int, int] = (-1, -1),
    share: bool = True,
    num_splits: int = 0,
    batch_invariant: bool = False,
    sm_margin: int = 0,
    capacity: _Capacity | None = None,
) -> int:
    """The size of the `workspace` that `plan` or `paged_attention` needs for these arguments.

    It follows from their shapes, the options and the capacity, never from the table's values.
    """
    layer = q, k_cache, v_cache, q_rope, k_rope_cache
    tables = block_table, seq_lens, cu_seqlens_q, page_indptr
    options = share, causal, window, num_splits, batch_invariant, sm_margin, capacity, None

    def ask() -> int:
        inputs, batch = _arguments.inputs(*layer), _arguments.batch(*tables)
        return _core.workspace_bytes(inputs, batch, _arguments.plan_options(*options))

    return _untraced(ask)


def merge(outs: Array, lses: Array, *, out: Array | None = None) -> tuple[Array, Array]:
    """Combines attention over disjoint sets of keys into attention over their union.

    Args:
        outs: [parts, tokens, heads, dim].
        lses: float32 [parts, tokens, heads], in natural log. A part with an infinite LSE is
            empty, and its output is ignored.
        out: Where to write the result, in any floating dtype. None: a new array like `outs`.

    Returns:
        (out [tokens, heads, dim], lse [tokens, heads]).
    """
    if _is_traced() and _is_tensor(outs):
        result, lse = _torch_ops().merge(outs, lses, out)
        return result, lse
    parts = _arguments.parts(outs, lses)

    def call(outputs: _arguments.Group) -> None:
        _core.merge(parts, outputs, _arguments.stream(outs))

    shape = KINDS[type(outs)].shape("outs", outs)[1:]
    result, lse = _with_outputs(call, "outs", outs, shape, out, return_lse=True)
    return result, lse


def append(k: Array, v: Array, k_cache: Array, v_cache: Array, slots: Array) -> None:
    """Writes new tokens into the caches, converting them to the caches' dtype.

    Args:
        k: [tokens, kv_heads, qk_dim].
        v: [tokens, kv_heads, v_dim]. Where `v_cache` is the view `k_cache[..., :v_dim]`, this must
            be the view `k[..., :v_dim]`.
        k_cache: [pages, page_size, kv_heads, qk_dim].
        v_cache: [pages, page_size, kv_heads, v_dim].
        slots: [tokens], on the caches' device: page * page_size + offset, or negative to skip
            the token. A slot past the end is an error on the CPU, and is skipped on a GPU.
    """
    if _is_traced() and _is_tensor(k_cache):
        _torch_ops().append(k, v, k_cache, v_cache, slots)
        return
    _core.append(_arguments.appended(k, v, k_cache, v_cache, slots), _arguments.stream(k_cache))
    mark_written(k_cache)
    mark_written(v_cache)
