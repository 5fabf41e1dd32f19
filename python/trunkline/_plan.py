"""Plans: made once for a step, and run for each layer."""

import sys
from collections.abc import Callable
from typing import Any, TypeAlias, cast

from trunkline import _arguments, _core, _eager
from trunkline._arguments import Group, Scale, gather_new
from trunkline._arrays import KINDS, Array, is_traced
from trunkline._handles import make_handle
from trunkline._routing import fallback, is_tensor, needs_fallback, traced, untraced

_Capacity: TypeAlias = tuple[int, int] | tuple[int, int, int]


class Plan:
    """The schedule of one step, made by `plan`. Printing it shows the sharing that it found."""

    def __init__(self, core: Any, stream: Callable[[], int], handle: Array | None) -> None:
        self._core = core
        self._is_fallback = not isinstance(core, _core.Plan)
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
        softcap: float = 0.0,
        alibi_slopes: Array | None = None,
        sink_logits: Array | None = None,
        tree_mask: Array | None = None,
        q_scale: Scale = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        k: Array | None = None,
        v: Array | None = None,
        k_rope: Array | None = None,
        rotary_cos: Array | None = None,
        rotary_sin: Array | None = None,
        rotary_interleaved: bool = False,
        positions: Array | None = None,
        out: Array | None = None,
        lse: Array | None = None,
        return_lse: bool = False,
    ) -> Array:
        """Attention for one layer. Arguments and result are as in `paged_attention`."""
        layer = q, k_cache, v_cache, q_rope, k_rope_cache
        new = gather_new(k, v, k_rope, (rotary_cos, rotary_sin, rotary_interleaved, positions))
        scoring = scale, softcap, alibi_slopes, sink_logits, tree_mask, q_scale, k_scale, v_scale
        results = out, lse, return_lse
        if self._is_fallback:
            return untraced(self._core.run, layer, new, scoring, results)
        if self._handle is not None and is_traced() and is_tensor(q):
            return traced().run(self._handle, layer, new, scoring, results)
        return _eager.attend(self._core.run, self._stream(), layer, new, scoring, results)

    def update(
        self,
        block_table: Array | None,
        seq_lens: Array | None,
        *,
        cu_seqlens_q: Array | None = None,
        page_indptr: Array | None = None,
        cu_seqlens_k: Array | None = None,
        seqused_q: Array | None = None,
        left_pad: Array | None = None,
        batch_index: Array | None = None,
    ) -> None:
        """Plans another batch in place. After an error the old one stays planned.

        With a `capacity` and a batch on the GPU, this allocates nothing and waits for nothing.
        Without a `capacity`, the plan grows as needed until a CUDA graph captures it.
        """
        starts = cu_seqlens_q, page_indptr, cu_seqlens_k
        tables = block_table, seq_lens, *starts, seqused_q, left_pad, batch_index
        if self._is_fallback:
            untraced(self._core.update, tables)
        elif self._handle is not None and is_traced():
            traced().update(self._handle, tables)
        else:
            self._core.update(_arguments.batch(tables), self._stream())

    def check(self) -> None:
        """Raises ValueError for the first bad value of a batch that lay on the GPU. Waits for it.

        Such a value turns its rows to NaN. On the host it would have raised at once.
        """
        untraced(self._ask, "check")

    @property
    def stats(self) -> _core.PlanStats:
        """KV bytes read and saved, and how the work is cut. Waits for the GPU."""
        return cast(_core.PlanStats, untraced(self._ask, "stats"))

    def __repr__(self) -> str:
        return cast(str, untraced(self._ask, "describe"))

    def _ask(self, question: str) -> object:
        return getattr(self._core, question)(self._stream())


def plan(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    block_table: Array | None,
    seq_lens: Array | None,
    *,
    q_rope: Array | None = None,
    k_rope_cache: Array | None = None,
    cu_seqlens_q: Array | None = None,
    page_indptr: Array | None = None,
    cu_seqlens_k: Array | None = None,
    seqused_q: Array | None = None,
    left_pad: Array | None = None,
    batch_index: Array | None = None,
    causal: bool = True,
    window: tuple[int, int] = (-1, -1),
    sink_tokens: int = 0,
    attention_chunk: int = 0,
    share: bool = True,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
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
    starts = cu_seqlens_q, page_indptr, cu_seqlens_k
    tables = block_table, seq_lens, *starts, seqused_q, left_pad, batch_index
    mask = causal, window, sink_tokens, attention_chunk
    choices = *mask, share, num_splits, pack_gqa, batch_invariant, sm_margin
    return untraced(_make_plan, layer, tables, (choices, capacity, workspace))


def _make_plan(layer: Group, tables: Group, options: Group) -> Plan:
    q = layer[0]
    if is_tensor(q) and needs_fallback(q):
        return Plan(fallback().FallbackPlan(layer, tables, *options[:2]), lambda: 0, None)
    stream = KINDS[type(q)].stream_getter(q)
    inputs, batch = _arguments.inputs(layer), _arguments.batch(tables)
    core = _core.Plan(inputs, batch, _arguments.plan_options(*options), stream())
    # Traced code cannot make a handle, so any plan that it may meet gets one now.
    handle = make_handle(sys.modules["torch"], core, stream) if is_tensor(q) else None
    return Plan(core, stream, handle)


def workspace_bytes(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    block_table: Array | None,
    seq_lens: Array | None,
    *,
    q_rope: Array | None = None,
    k_rope_cache: Array | None = None,
    cu_seqlens_q: Array | None = None,
    page_indptr: Array | None = None,
    cu_seqlens_k: Array | None = None,
    seqused_q: Array | None = None,
    left_pad: Array | None = None,
    batch_index: Array | None = None,
    causal: bool = True,
    window: tuple[int, int] = (-1, -1),
    sink_tokens: int = 0,
    attention_chunk: int = 0,
    share: bool = True,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    batch_invariant: bool = False,
    sm_margin: int = 0,
    capacity: _Capacity | None = None,
) -> int:
    """The size of the `workspace` that `plan` or `paged_attention` needs for these arguments.

    It follows from their shapes, the options and the capacity, never from the table's values.
    """
    layer = q, k_cache, v_cache, q_rope, k_rope_cache
    starts = cu_seqlens_q, page_indptr, cu_seqlens_k
    tables = block_table, seq_lens, *starts, seqused_q, left_pad, batch_index
    mask = causal, window, sink_tokens, attention_chunk
    choices = *mask, share, num_splits, pack_gqa, batch_invariant, sm_margin

    def ask() -> int:
        if is_tensor(q) and needs_fallback(q):
            return 0
        options = _arguments.plan_options(choices, capacity, None)
        return _core.workspace_bytes(_arguments.inputs(layer), _arguments.batch(tables), options)

    return untraced(ask)
