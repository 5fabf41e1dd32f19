"""Arguments in the groups that the extension takes, which mirror the structs of the C++ API.

The public calls gather their arguments in plain tuples, which cost least:

    layer     as in `LAYER_NAMES`
    tables    as in `BATCH_NAMES`
    choices   causal, window, sink_tokens, attention_chunk, share, num_splits, pack_gqa,
              batch_invariant, sm_margin
    scoring   as in `SCORING_NAMES`
    new       k, v, k_rope, rotary; or None if no array of them is given
    rotary    rotary_cos, rotary_sin, rotary_interleaved, positions
    dropout   probability, key; or None for none
    upstream  out, lse, d_out, d_lse
"""

from numbers import Real
from typing import Any, TypeAlias

from trunkline._arrays import (
    KINDS,
    LISTS,
    Array,
    dtype_of,
    export,
    export_indices,
    export_optional,
    refuse_gradients,
    shape_of,
)

Group: TypeAlias = tuple[Any, ...]

Scale: TypeAlias = "float | Array | None"
"""What stored values are multiplied by to give the true ones. None is 1."""

LAYER_NAMES = "q", "k_cache", "v_cache", "q_rope", "k_rope_cache"
SCORING_NAMES = (
    "scale",
    "softcap",
    "alibi_slopes",
    "sink_logits",
    "tree_mask",
    "q_scale",
    "k_scale",
    "v_scale",
)
BATCH_NAMES = (
    "block_table",
    "seq_lens",
    "cu_seqlens_q",
    "page_indptr",
    "cu_seqlens_k",
    "seqused_q",
    "left_pad",
    "batch_index",
)

_PLAIN = float, type(None)


def gather_new(k: Array, v: Array, k_rope: Array, rotary: Group) -> Group | None:
    if k is v is k_rope is rotary[0] is rotary[1] is rotary[3] is None:
        return None
    return k, v, k_rope, rotary


def inputs(layer: Group) -> Group:
    """Without appended tokens, whose place is the last."""
    q, k_cache, v_cache, q_rope, k_rope_cache = layer
    return (
        KINDS[type(q)].export("q", q),
        KINDS[type(k_cache)].export("k_cache", k_cache),
        KINDS[type(v_cache)].export("v_cache", v_cache),
        None if q_rope is None else export("q_rope", q_rope),
        None if k_rope_cache is None else export("k_rope_cache", k_rope_cache),
        None,
    )


def appended(layer: Group, new: Group, out: Array) -> Group:
    k, v, k_rope, turning = new
    return (
        export_optional("k", k),
        export_optional("v", v),
        export_optional("k_rope", k_rope),
        rotary(*turning),
        None if turning[0] is None else export("out", _room_for_rotated_q(layer, out)),
    )


def _room_for_rotated_q(layer: Group, out: Array) -> Array:
    """The output if it will do, since each row of q is read before that row is written."""
    q, _, _, q_rope, _ = layer
    name, turned = ("q", q) if q_rope is None else ("q_rope", q_rope)
    shape, dtype = shape_of(name, turned), dtype_of(name, turned)
    if q_rope is None and (shape_of("out", out), dtype_of("out", out)) == (shape, dtype):
        return out
    return KINDS[type(turned)].empty(name, turned, shape, dtype)


def rotary(cos: Array, sin: Array, interleaved: bool, positions: Array) -> Group:
    tables = export_optional("rotary_cos", cos), export_optional("rotary_sin", sin)
    return *tables, interleaved, export_indices("positions", positions)


def batch(tables: Group) -> Group:
    for table in tables:
        if table is not None:
            return tuple(map(export_indices, BATCH_NAMES, tables))
    return tables


def plan_options(choices: Group, capacity: object, workspace: Array | None) -> Group:
    return *choices, capacity, None if workspace is None else export("workspace", workspace)


def run_options(scoring: Group) -> Group:
    scale, softcap, alibi_slopes, sink_logits, tree_mask, q_scale, k_scale, v_scale = scoring
    if not (type(scale) in _PLAIN and type(softcap) in _PLAIN):
        # The extension would take a tensor for its value.
        refuse_gradients(SCORING_NAMES, scoring)
    if alibi_slopes is sink_logits is tree_mask is q_scale is k_scale is v_scale is None:
        return scoring
    return (
        scale,
        softcap,
        export_optional("alibi_slopes", alibi_slopes),
        export_optional("sink_logits", sink_logits),
        export_optional("tree_mask", tree_mask),
        export_scale("q_scale", q_scale),
        export_scale("k_scale", k_scale),
        export_scale("v_scale", v_scale),
    )


def append_options(scales: Group, turning: Group) -> Group:
    """The two arguments that stand for them."""
    return tuple(map(export_scale, ("k_scale", "v_scale"), scales)), rotary(*turning)


def dropout(probability: float, key: Array) -> Group:
    """One more entry for the run options."""
    refuse_gradients(("dropout",), (probability,))
    return probability, tuple(key) if isinstance(key, LISTS) else export("dropout_key", key)


def export_scale(name: str, scale: Scale) -> object:
    if scale is None:
        return None
    return float(scale) if isinstance(scale, Real) else export(name, scale)


def outputs(out: Array, lse: Array | None) -> Group:
    return KINDS[type(out)].export("out", out), None if lse is None else export("lse", lse)


def stream(like: Array) -> int:
    return KINDS[type(like)].stream_getter(like)()
