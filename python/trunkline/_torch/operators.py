"""The operators, `torch.ops.trunkline.*`.

Each of these writes into tensors that it is given and returns nothing. The results are allocated
by traced code, as eager code allocates them, so their shapes, strides and dtypes cannot differ.

Caches are often views. PyTorch rebuilds a view that an operator writes to from its storage offset,
and gets that wrong if the offset is symbolic or differs from the traced call's. Views that are only
read are right. So an operator named `_unseen` writes to caches while it claims only to read them,
between two fences that claim to write. The first gives it memory that no earlier reader still
needs, and later readers wait for the second.
"""

from typing import Any

import torch
from torch import Tensor

from trunkline import _arguments, _eager, _handles
from trunkline._arguments import Group
from trunkline._torch.latent_views import hide_view, restore_view
from trunkline._torch.registration import NEVER_RECORD, library, operator
from trunkline._wording import DENSE_NAMES


def _optional(*names: str) -> tuple[str, ...]:
    return tuple(f"Tensor? {name}=None" for name in names)


def _scales(*names: str) -> tuple[str, ...]:
    """A schema has no type for an array or a number, so each scale has a place for both."""
    return *_optional(*names), *(f"float {name}_number=1.0" for name in names)


def _join_scales(members: Group) -> Group:
    arrays, numbers = members[: len(members) // 2], members[len(members) // 2 :]
    pairs = zip(arrays, numbers, strict=True)
    return tuple(number if array is None else array for array, number in pairs)


# The groups of `_arguments`, in a schema's words.
_LAYER = "Tensor q", "Tensor k_cache", "Tensor v_cache", "Tensor? q_rope", "Tensor? k_rope_cache"
TABLES = (
    *(f"Tensor? {name}" for name in _arguments.BATCH_NAMES[:4]),
    *_optional(*_arguments.BATCH_NAMES[4:]),
)
_OUTPUTS = "Tensor(o!) out", "Tensor(l!)? lse"
_SCORING = (
    "float? scale",
    "float softcap=0.0",
    *_optional("alibi_slopes", "sink_logits", "tree_mask"),
    *_scales("q_scale", "k_scale", "v_scale"),
)
CHOICES = (
    "bool causal",
    "SymInt[] window",
    "SymInt sink_tokens=0",
    "SymInt attention_chunk=0",
    "bool share",
    "SymInt num_splits",
    "bool? pack_gqa=None",
    "bool batch_invariant",
    "SymInt sm_margin",
)
DROPOUT = "float dropout=0.0", "Tensor? dropout_key=None"
_ROTARY = (
    *_optional("rotary_cos", "rotary_sin"),
    "bool rotary_interleaved=False",
    *_optional("positions"),
)
_NEW = "Tensor? k", "Tensor? v", "Tensor? k_rope", *_ROTARY
_WRITTEN_CACHES = "Tensor(k!) k_cache", "Tensor(v!) v_cache"
# A plan's operators all claim to write to its handle. That chains them, each to the one before, so
# that the compiler can neither reorder, merge nor drop them.
_HANDLE = "Tensor(h!) handle"

_ONE_CALL = _LAYER, TABLES, _OUTPUTS, _SCORING, CHOICES, "Tensor(w!)? workspace"
_RUN = _HANDLE, _LAYER, _OUTPUTS, _SCORING

torch.library.define("trunkline::_hide_view", "(Tensor k, Tensor(v) v) -> Tensor(v)", lib=library)
torch.library.impl("trunkline::_hide_view", "CompositeImplicitAutograd", hide_view, lib=library)


def _layer(members: Group) -> Group:
    q, k_cache, v_cache, *rope = members
    return q, k_cache, restore_view(k_cache, v_cache), *rope


def _new(members: Group | None) -> Group | None:
    if members is None:
        return None
    k, v, k_rope, *rotary = members
    return k, v if k is None or v is None else restore_view(k, v), k_rope, tuple(rotary)


def _scoring(members: Group) -> Group:
    return *members[:-6], *_join_scales(members[-6:])


def _paged_attention(
    layer: Group,
    tables: Group,
    outputs: Group,
    scoring: Group,
    choices: Group,
    workspace: Tensor | None,
    new: Group | None = None,
    dropout: Group | None = None,
) -> None:
    scoring, results = _scoring(scoring), (*outputs, False)
    _eager.paged_attention(
        _layer(layer), _new(new), tables, choices, workspace, scoring, results, dropout
    )


paged_attention = operator("paged_attention", *_ONE_CALL)(_paged_attention)
paged_attention_unseen = operator("_paged_attention_unseen", *_ONE_CALL, _NEW)(_paged_attention)


@operator("attention", *_ONE_CALL, DROPOUT)
def attention(*groups: Any) -> None:
    *call, dropout = groups
    with DENSE_NAMES:
        _paged_attention(*call, dropout=dropout)  # type: ignore[misc]


def _run(
    handle: Tensor, layer: Group, outputs: Group, scoring: Group, new: Group | None = None
) -> None:
    entry, results = _handles.find(handle), (*outputs, False)
    _eager.attend(
        entry.plan.run, entry.stream(), _layer(layer), _new(new), _scoring(scoring), results
    )


run = operator("run", *_RUN, tags=NEVER_RECORD)(_run)
run_unseen = operator("_run_unseen", *_RUN, _NEW, tags=NEVER_RECORD)(_run)


@operator("update", _HANDLE, TABLES, tags=NEVER_RECORD)
def update(handle: Tensor, tables: Group) -> None:
    entry = _handles.find(handle)
    entry.plan.update(_arguments.batch(tables), entry.stream())


@operator("merge", "Tensor outs", "Tensor lses", _OUTPUTS)
def merge(outs: Tensor, lses: Tensor, outputs: Group) -> None:
    _eager.merge(outs, lses, (*outputs, False))


@operator("rotate", "Tensor x", "Tensor(o!) out", _ROTARY)
def rotate(x: Tensor, out: Tensor, rotary: Group) -> None:
    _eager.rotate(x, rotary, out)


def _do_nothing(*arguments: object) -> None:
    pass


_fence_bases = operator("_fence", _WRITTEN_CACHES, "Tensor? after")(_do_nothing)


def _fence(caches: Group, after: Tensor | None) -> None:
    # Not the views, which aot_eager would rebuild in a copy of their base that lacks its offset.
    _fence_bases(tuple(cache if cache._base is None else cache._base for cache in caches), after)


fence = operator("_fence_views", _WRITTEN_CACHES, "Tensor? after", decomposition=_fence)(
    _do_nothing
)

_NEW_TOKENS = "Tensor k", "Tensor v"
_APPEND_OPTIONS = "Tensor slots", _scales("k_scale", "v_scale"), _ROTARY


def _append(
    new: Group,
    caches: Group,
    slots: Tensor,
    scales: Group,
    rotary: Group,
    done: Tensor | None = None,
) -> None:
    new, caches = (new[0], restore_view(*new)), (caches[0], restore_view(*caches))
    _eager.append(new, caches, slots, _join_scales(scales), rotary)


_append_unseen = operator(
    "_append_unseen", _NEW_TOKENS, _LAYER[1:3], *_APPEND_OPTIONS, "Tensor(d!) done"
)(_append)


def _append_between_fences(new: Group, caches: Group, *options: object) -> None:
    new, caches = (new[0], hide_view(*new)), (caches[0], hide_view(*caches))
    done = caches[0].new_empty(1)
    _fence(caches, None)
    _append_unseen(new, caches, *options, done)
    _fence(caches, done)


append = operator(
    "append", _NEW_TOKENS, _WRITTEN_CACHES, *_APPEND_OPTIONS, decomposition=_append_between_fences
)(_append)
