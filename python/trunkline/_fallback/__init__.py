"""The functions of `_eager` for devices that we have no kernels for. This imports PyTorch."""

from trunkline._arguments import Group
from trunkline._arrays import Array
from trunkline._eager import dense
from trunkline._fallback import operations
from trunkline._fallback.checks import refusal
from trunkline._fallback.plan import FallbackPlan
from trunkline._routing import untraced

__all__ = [
    "FallbackPlan",
    "append",
    "attention",
    "attention_backward",
    "merge",
    "paged_attention",
    "rotate",
]


def paged_attention(
    layer: Group,
    new: Group | None,
    tables: Group,
    choices: Group,
    workspace: Array | None,
    scoring: Group,
    results: Group,
    dropout: Group | None = None,
) -> Array:
    if dropout is not None:
        raise refusal("dropout", "Leave it at 0.")
    plan = untraced(FallbackPlan, layer, tables, choices, None)
    return untraced(plan.run, layer, new, scoring, results)


attention = dense(paged_attention)


def attention_backward(*groups: object) -> Group:
    raise refusal("attention_backward", "Train with scaled_dot_product_attention.")


def merge(outs: Array, lses: Array, results: Group) -> Array:
    return untraced(operations.merge, outs, lses, results[0])


def append(new: Group, caches: Group, slots: Array, scales: Group, rotary: Group) -> None:
    untraced(operations.append, new, caches, slots, scales, rotary)


def rotate(x: Array, rotary: Group, out: Array | None) -> Array:
    raise refusal("rotate", "Use the model's own rotary embedding.")
