"""The functions of `_eager` for devices that we have no kernels for. This imports PyTorch."""

from trunkline._arguments import Group
from trunkline._arrays import Array
from trunkline._fallback import operations
from trunkline._fallback.checks import refusal
from trunkline._fallback.plan import FallbackPlan
from trunkline._tracing import untraced
from trunkline._wording import DENSE_NAMES

__all__ = ["FallbackPlan", "append", "attention", "merge", "paged_attention", "rotate"]


def paged_attention(
    layer: Group,
    new: Group | None,
    tables: Group,
    choices: Group,
    workspace: Array | None,
    scoring: Group,
    results: Group,
) -> Array:
    plan = untraced(FallbackPlan, layer, tables, choices, None)
    return untraced(plan.run, layer, new, scoring, results)


def attention(
    layer: Group,
    tables: Group,
    choices: Group,
    workspace: Array | None,
    scoring: Group,
    results: Group,
) -> Array:
    with DENSE_NAMES:
        return paged_attention(layer, None, tables, choices, workspace, scoring, results)


def merge(outs: Array, lses: Array, results: Group) -> Array:
    return untraced(operations.merge, outs, lses, results[0])


def append(new: Group, caches: Group, slots: Array, scales: Group, rotary: Group) -> None:
    untraced(operations.append, new, caches, slots, scales, rotary)


def rotate(x: Array, rotary: Group, out: Array | None) -> Array:
    raise refusal("rotate", "Use the model's own rotary embedding.")
