"""The calls on the groups of `_arguments`. They convert and allocate; the C++ API checks.

`results` is (out, lse, return_lse), as the caller gave them.
"""

from __future__ import annotations  # or each call would evaluate those of its inner functions

import sys
from collections.abc import Callable

from trunkline import _arguments, _core
from trunkline._arguments import Group
from trunkline._arrays import (
    FLOAT8,
    KINDS,
    Array,
    dtype_of,
    export,
    export_indices,
    export_optional,
    mark_written,
    shape_of,
)
from trunkline._wording import DENSE_NAMES


def _with_outputs(
    call: Callable[[Array, Array | None], None],
    name: str,
    like: Array,
    shape: tuple[int, ...],
    results: Group,
) -> Array:
    """Allocates the results that the caller did not bring, as `like`, and has `call` fill them."""
    given_out, given_lse, return_lse = results
    out, lse, kind = given_out, given_lse, KINDS[type(like)]
    if out is None:
        dtype = kind.dtype(name, like)
        out = kind.empty(name, like, shape, "bfloat16" if dtype == FLOAT8 else dtype)
    if lse is None and return_lse:
        lse = kind.empty(name, like, shape[:-1], "float32")
    call(out, lse)
    out = _finish(like, out, given_out)
    return out if lse is None else (out, _finish(like, lse, given_lse))


def _finish(like: Array, written: Array, given: Array | None) -> Array:
    if given is None:
        return KINDS[type(like)].finish(like, written)
    mark_written(given)
    return given


def attend(
    call: Callable[[Group, Group, Group], None],
    layer: Group,
    new: Group | None,
    scoring: Group,
    results: Group,
) -> Array:
    """`call` takes the extension's inputs, outputs and run options."""
    q, k_cache, v_cache, _, k_rope_cache = layer
    inputs = _arguments.inputs(layer)  # first, so that nothing is allocated like a bad q

    def fill(out: Array, lse: Array | None) -> None:
        outputs, options = _arguments.outputs(out, lse), _arguments.run_options(scoring)
        if new is None:
            call(inputs, outputs, options)
            return
        call((*inputs[:-1], _arguments.appended(layer, new, out)), outputs, options)
        for cache in (k_cache, v_cache, k_rope_cache):
            mark_written(cache)

    shape = shape_of("q", q)[:-1] + shape_of("v_cache", v_cache)[-1:]
    return _with_outputs(fill, "q", q, shape, results)


def _with_dropout(run_options: Group, dropout: Group | None) -> Group:
    if dropout is None or dropout[0] == 0:
        return run_options
    return *run_options, _arguments.dropout(*dropout)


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
    def call(inputs: Group, outputs: Group, run_options: Group) -> None:
        batch, options = _arguments.batch(tables), _arguments.plan_options(choices, None, workspace)
        stream = _arguments.stream(layer[0])
        if dropout is not None:
            run_options = _with_dropout(run_options, dropout)
        _core.paged_attention(inputs, batch, outputs, options, run_options, stream)

    return attend(call, layer, new, scoring, results)


def attention(
    layer: Group,
    tables: Group,
    choices: Group,
    workspace: Array | None,
    scoring: Group,
    results: Group,
    dropout: Group | None,
    deterministic: bool = False,
) -> Array:
    with DENSE_NAMES:
        return paged_attention(layer, None, tables, choices, workspace, scoring, results, dropout)


def attention_backward(
    layer: Group,
    upstream: Group,
    tables: Group,
    choices: Group,
    scoring: Group,
    dropout: Group | None,
    deterministic: bool,
) -> Group:
    q, k, v, _, _ = layer
    out, lse, d_out, d_lse = upstream
    kind, torch = KINDS[type(q)], sys.modules.get("torch")
    if torch is not None and torch.are_deterministic_algorithms_enabled():
        deterministic = True

    def empty_like(name: str, array: Array | None) -> Array | None:
        if array is None:
            return None
        return kind.empty("q", q, shape_of(name, array), dtype_of(name, array))

    with DENSE_NAMES:
        inputs, run_options = _arguments.inputs(layer), _arguments.run_options(scoring)
        given = export("out", out), export("lse", lse), export("d_out", d_out)
        gradients = list(map(empty_like, ("q", "k", "v", "sink_logits"), (q, k, v, scoring[3])))
        _core.attention_backward(
            inputs,
            _arguments.batch(tables),
            (*given, export_optional("d_lse", d_lse)),
            tuple(export_optional("a gradient", gradient) for gradient in gradients),
            _arguments.plan_options(choices, None, None),
            _with_dropout(run_options, dropout),
            deterministic,
            _arguments.stream(q),
        )
    return tuple(kind.finish(q, gradient) for gradient in gradients if gradient is not None)


def run(
    plan: _core.Plan, stream: int, layer: Group, new: Group | None, scoring: Group, results: Group
) -> Array:
    out, lse, return_lse = results
    if out is not None and new is lse is None and not return_lse:  # nothing to allocate
        inputs, outputs = _arguments.inputs(layer), _arguments.outputs(out, None)
        plan.run(inputs, outputs, _arguments.run_options(scoring), stream)
        mark_written(out)
        return out

    def call(inputs: Group, outputs: Group, options: Group) -> None:
        plan.run(inputs, outputs, options, stream)

    return attend(call, layer, new, scoring, results)


def merge(outs: Array, lses: Array, results: Group) -> Array:
    parts = export("outs", outs), export("lses", lses)

    def fill(out: Array, lse: Array | None) -> None:
        _core.merge(parts, _arguments.outputs(out, lse), _arguments.stream(outs))

    return _with_outputs(fill, "outs", outs, shape_of("outs", outs)[1:], results)


def append(new: Group, caches: Group, slots: Array, scales: Group, rotary: Group) -> None:
    arrays = map(export, ("k", "v", "k_cache", "v_cache"), (*new, *caches))
    exported = *arrays, export_indices("slots", slots)
    scales, rotary = _arguments.append_options(scales, rotary)
    _core.append(exported, scales, rotary, _arguments.stream(caches[0]))
    for cache in caches:
        mark_written(cache)


def rotate(x: Array, rotary: Group, out: Array | None) -> Array:
    kind = KINDS[type(x)]
    source = kind.export("x", x)
    result = kind.empty("x", x, kind.shape("x", x), kind.dtype("x", x)) if out is None else out
    _core.rotate((source, export("out", result)), _arguments.rotary(*rotary), _arguments.stream(x))
    return _finish(x, result, out)
