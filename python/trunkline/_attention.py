"""The public calls. They convert and allocate; the C++ API checks."""

from collections.abc import Callable

from trunkline import _core
from trunkline._arrays import KINDS, Array, export, export_indices, mark_written


def _inputs(q: Array, k_cache: Array, v_cache: Array) -> tuple[object, ...]:
    return export("q", q), export("k_cache", k_cache), export("v_cache", v_cache)


def _batch(block_table: Array, seq_lens: Array, cu_seqlens_q: Array | None) -> tuple[object, ...]:
    return (
        export_indices("block_table", block_table),
        export_indices("seq_lens", seq_lens),
        export_indices("cu_seqlens_q", cu_seqlens_q),
    )


def _stream(like: Array) -> int:
    return KINDS[type(like)].stream_getter(like)()


def _out_shape(q: Array, v_cache: Array) -> tuple[int, ...]:
    return KINDS[type(q)].shape("q", q)[:2] + KINDS[type(v_cache)].shape("v_cache", v_cache)[-1:]


def _with_outputs(
    call: Callable[[tuple[object, ...]], None],
    name: str,
    like: Array,
    shape: Callable[[], tuple[int, ...]],
    out: Array | None,
    return_lse: bool,
) -> Array:
    """Allocates the results that the caller did not bring, as `like`, and has `call` fill them."""
    if out is not None and not return_lse:
        call((export("out", out), None))
        mark_written(out)
        return out
    kind, sizes = KINDS[type(like)], shape()
    result = kind.empty(name, like, sizes, float32=False) if out is None else out
    lse = kind.empty(name, like, sizes[:2], float32=True) if return_lse else None
    call((export("out", result), export("lse", lse)))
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
    cu_seqlens_q: Array | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: tuple[int, int] = (-1, -1),
    share: bool = True,
    num_splits: int = 0,
    out: Array | None = None,
    return_lse: bool = False,
) -> Array:
    """Exact attention over a paged cache, reading the pages that requests share only once.

    This plans and runs. To plan once for all layers of a step, use `plan`.

    Args:
        q: [tokens, q_heads, qk_dim].
        k_cache: [pages, page_size, kv_heads, qk_dim]. Any strides work without a copy, if the
            last dimension is contiguous.
        v_cache: [pages, page_size, kv_heads, v_dim].
        block_table: [batch, max_pages], int32 or int64. Entries that no query sees are ignored.
        seq_lens: [batch], including the query tokens, which are the last of their sequence.
        cu_seqlens_q: [batch + 1], where each request's tokens start in q. None: one token each.
        scale: Multiplies q.k. None: 1 / sqrt(qk_dim).
        causal: Whether a query is kept from seeing later tokens.
        window: A query at position p sees keys p - left to p + right. -1 is no bound.
        share: False reads every request's pages separately.
        num_splits: Cuts every KV range into this many parts. 0 leaves it to the planner.
        out: Where to write the result, in q's dtype or float32. It may be q itself.
        return_lse: Also return the log-sum-exp: float32 [tokens, q_heads], in natural log.

    Returns:
        out [tokens, q_heads, v_dim], or (out, lse), as q's kind of array. A query that sees no
        key gives zeros and -inf.

    Raises:
        ValueError, TypeError: For a bad argument. Nothing has been written.
    """
    inputs, batch = _inputs(q, k_cache, v_cache), _batch(block_table, seq_lens, cu_seqlens_q)
    options = share, causal, window, num_splits

    def call(outputs: tuple[object, ...]) -> None:
        _core.paged_attention(inputs, batch, outputs, options, scale, _stream(q))

    return _with_outputs(call, "q", q, lambda: _out_shape(q, v_cache), out, return_lse)


class Plan:
    """The schedule of one step, made by `plan`. Printing it shows the sharing that it found."""

    def __init__(self, core: _core.Plan, stream: Callable[[], int]) -> None:
        self._core = core
        self._stream = stream

    def run(
        self,
        q: Array,
        k_cache: Array,
        v_cache: Array,
        *,
        scale: float | None = None,
        out: Array | None = None,
        return_lse: bool = False,
    ) -> Array:
        """Attention for one layer. Arguments and result are as in `paged_attention`."""
        inputs = _inputs(q, k_cache, v_cache)

        def call(outputs: tuple[object, ...]) -> None:
            self._core.run(inputs, outputs, scale, self._stream())

        return _with_outputs(call, "q", q, lambda: _out_shape(q, v_cache), out, return_lse)

    def update(
        self, block_table: Array, seq_lens: Array, *, cu_seqlens_q: Array | None = None
    ) -> None:
        """Plans another batch, of any size, in place. After an error the old one stays planned."""
        self._core.update(_batch(block_table, seq_lens, cu_seqlens_q), self._stream())

    @property
    def stats(self) -> _core.PlanStats:
        """KV bytes read and saved, and how the work is cut."""
        return self._core.stats()

    def __repr__(self) -> str:
        return self._core.describe()


def plan(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    block_table: Array,
    seq_lens: Array,
    *,
    cu_seqlens_q: Array | None = None,
    causal: bool = True,
    window: tuple[int, int] = (-1, -1),
    share: bool = True,
    num_splits: int = 0,
) -> Plan:
    """Finds the sharing in a batch and schedules it, once for all layers with the same mask.

    The arguments are as in `paged_attention`. Of q and the caches, only the shapes, dtypes and
    device are read. The plan keeps its own copy of the table.
    """
    stream = KINDS[type(q)].stream_getter(q)
    inputs, batch = _inputs(q, k_cache, v_cache), _batch(block_table, seq_lens, cu_seqlens_q)
    return Plan(_core.Plan(inputs, batch, (share, causal, window, num_splits), stream()), stream)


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
    parts = export("outs", outs), export("lses", lses)

    def call(outputs: tuple[object, ...]) -> None:
        _core.merge(parts, outputs, _stream(outs))

    def shape() -> tuple[int, ...]:
        return KINDS[type(outs)].shape("outs", outs)[1:]

    result, lse = _with_outputs(call, "outs", outs, shape, out, return_lse=True)
    return result, lse


def append(k: Array, v: Array, k_cache: Array, v_cache: Array, slots: Array) -> None:
    """Writes new tokens into the caches, converting them to the caches' dtype.

    Args:
        k: [tokens, kv_heads, qk_dim].
        v: [tokens, kv_heads, v_dim].
        k_cache: [pages, page_size, kv_heads, qk_dim].
        v_cache: [pages, page_size, kv_heads, v_dim].
        slots: [tokens], on the caches' device: page * page_size + offset, or negative to skip
            the token. A slot past the end is an error on the CPU, and is skipped on a GPU.
    """
    values = export("k", k), export("v", v), export("k_cache", k_cache), export("v_cache", v_cache)
    _core.append((*values, export_indices("slots", slots)), _stream(k_cache))
    mark_written(k_cache)
    mark_written(v_cache)
