"""Defines PyTorch operators whose kernels and callers keep their arguments in groups."""

import ast
from collections.abc import Callable
from itertools import islice
from operator import itemgetter
from typing import Any

import torch

_Function = Callable[..., Any]

library = torch.library.Library("trunkline", "DEF")  # type: ignore[no-untyped-call]


def _tags(*names: str) -> tuple[torch.Tag, ...]:
    """Those that this version of PyTorch has."""
    return tuple(getattr(torch.Tag, name) for name in names if hasattr(torch.Tag, name))


# Otherwise Inductor may choose a layout whose last dimension is not contiguous.
_KEEP_STRIDES = _tags("needs_exact_strides", "needs_fixed_stride_order")[:1]
# A replay runs no host code, so it would use the plan that was recorded, whichever one is passed.
# Versions without the tag record no graph that has a CPU input, which a handle is.
NEVER_RECORD = _tags("cudagraph_unsafe")


def operator(
    name: str,
    *parameters: str | tuple[str, ...],
    tags: tuple[torch.Tag, ...] = (),
    decomposition: _Function | None = None,
    returns: str = "()",
    fake: _Function | None = None,
    autograd: _Function | None = None,
) -> Callable[[_Function], _Function]:
    """Turns a kernel into a function that calls the operator `name`.

    Both have one argument for each of `parameters`: a value, or a tuple of two or more. So has the
    `decomposition`, which the compiler traces in the operator's place; the `fake`, which makes
    empty results of the types in `returns`; and `autograd`, which records the call for backward.
    """
    groups = [(each,) if isinstance(each, str) else each for each in parameters]
    members = [member for group in groups for member in group]
    # Members with a default come last. They let a program that was exported without them load.
    order = sorted(range(len(members)), key=lambda index: "=" in members[index])
    defaults = tuple(ast.literal_eval(members[i].partition("=")[2] or "None") for i in order)
    places = map(order.index, range(len(members)))
    pickers = [itemgetter(*islice(places, len(group))) for group in groups]

    def regrouped(function: _Function) -> _Function:
        def regroup(*arguments: object) -> Any:
            arguments += defaults[len(arguments) :]  # which PyTorch drops
            return function(*[pick(arguments) for pick in pickers])

        return regroup

    def register(kernel: _Function) -> _Function:
        path, schema = f"trunkline::{name}", ", ".join(members[index] for index in order)
        all_tags = (torch.Tag.pt2_compliant_tag, *_KEEP_STRIDES, *tags)
        torch.library.define(path, f"({schema}) -> {returns}", lib=library, tags=all_tags)
        torch.library.impl(path, ("cpu", "cuda"), regrouped(kernel), lib=library)
        torch.library.register_fake(path, regrouped(fake) if fake else lambda *_: None, lib=library)
        for key, function in (("CompositeImplicitAutograd", decomposition), ("Autograd", autograd)):
            if function is not None:
                torch.library.impl(path, key, regrouped(function), lib=library)
        registered = getattr(torch.ops.trunkline, name)

        def call(*arguments: object) -> Any:
            values: list[object] = []
            for argument in arguments:
                values += argument if isinstance(argument, tuple) else (argument,)
            return registered(*[values[index] for index in order])

        return call

    return register
