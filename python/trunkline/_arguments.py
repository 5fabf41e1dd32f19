"""Arguments in the groups that the extension takes, which mirror the structs of the C++ API.

A run's arrays, optional ones included, form `inputs`. Its numbers need no conversion, so they go as
a plain tuple in the order of `RunOptions`.
"""

from typing import TypeAlias

from trunkline._arrays import KINDS, Array, export, export_indices

Group: TypeAlias = tuple[object, ...]


def inputs(
    q: Array, k_cache: Array, v_cache: Array, q_rope: Array | None, k_rope_cache: Array | None
) -> Group:
    # Here and in `outputs`, which run for every layer, `export` is spelled out to save its calls.
    return (
        KINDS[type(q)].export("q", q),
        KINDS[type(k_cache)].export("k_cache", k_cache),
        KINDS[type(v_cache)].export("v_cache", v_cache),
        None if q_rope is None else export("q_rope", q_rope),
        None if k_rope_cache is None else export("k_rope_cache", k_rope_cache),
    )


def batch(
    block_table: Array, seq_lens: Array, cu_seqlens_q: Array | None, page_indptr: Array | None
) -> Group:
    return (
        export_indices("block_table", block_table),
        export_indices("seq_lens", seq_lens),
        None if cu_seqlens_q is None else export_indices("cu_seqlens_q", cu_seqlens_q),
        None if page_indptr is None else export_indices("page_indptr", page_indptr),
    )


def plan_options(
    share: bool,
    causal: bool,
    window: object,
    num_splits: int,
    batch_invariant: bool,
    sm_margin: int,
    capacity: object,
    workspace: Array | None,
) -> Group:
    buffer = None if workspace is None else export("workspace", workspace)
    return share, causal, window, num_splits, batch_invariant, sm_margin, capacity, buffer


def outputs(out: Array, lse: Array | None) -> Group:
    return KINDS[type(out)].export("out", out), None if lse is None else export("lse", lse)


def parts(outs: Array, lses: Array) -> Group:
    return export("outs", outs), export("lses", lses)


def appended(k: Array, v: Array, k_cache: Array, v_cache: Array, slots: Array) -> Group:
    values = export("k", k), export("v", v), export("k_cache", k_cache), export("v_cache", v_cache)
    return *values, export_indices("slots", slots)


def stream(like: Array) -> int:
    return KINDS[type(like)].stream_getter(like)()
