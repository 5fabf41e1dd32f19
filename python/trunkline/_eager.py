"""The calls on the groups of `_arguments`. They convert and allocate; the C++ API checks.

`results` is (out, lse, return_lse), as the caller gave them.
"""

from __future__ import annotations  # or each call would evaluate those of its inner functions

import sys
from collections.abc import Callable

from trunkline import _arguments, _core
from trunkline._arguments import Group
from trunkline._arrays import (
    KINDS,
    Array,
    export,
    export_indices,
    export_optional,
    mark_written,
    shape_of,
)
from trunkline._wording import DENSE_NAMES


def _allocate(name: str, like: Array, shape: tuple[int, ...], results: Group) -> Group:
    """The output and the LSE, if one is wanted. Those that the caller did not bring are new."""
    out, lse, return_lse = results
    kind = KINDS[type(like)]
    if out is None:
        out = kind.empty_output(name, like, shape)
    if lse is None and return_lse:
        lse = kind.empty(name, like, shape[:-1], "float32")
    return out, lse


def _finish(like: Array, written: Array, given: Array | None) -> Array:
    if given is None:
        return KINDS[type(like)].finish(like, written)
    KINDS[type(given)].mark_written(given)
    return given


def attend(
    call: Callable[[Group, Group, Group, int], None],
    stream: int,
    layer: Group,
    new: Group | None,
    scoring: Group,
    results: Group,
) -> Array:
    """`call` takes the extension's inputs, outputs, run options and stream, as a plan's `run`."""
    q, k_cache, v_cache, _, k_rope_cache = layer
    inputs = _arguments.inputs(layer)  # first, so that nothing is allocated like a bad q
    out, lse, return_lse = results
    if out is None or return_lse:
        shape = shape_of("q", q)[:-1] + shape_of("v_cache", v_cache)[-1:]
        out, lse = _allocate("q", q, shape, results)
    if new is not None:
        inputs = *inputs[:-1], _arguments.appended(layer, new, out)
    call(inputs, _arguments.outputs(out, lse), _arguments.run_options(scoring), stream)
    if new is not None:
        for cache in (k_cache, v_cache, k_rope_cache):
            mark_written(cache)
    out = _finish(q, out, results[0])
    return out if lse is None else (out, _finish(q, lse, results[1]))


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
    def call(inputs: Group, outputs: Group, run_options: Group, stream: int) -> None:
        batch, options = _arguments.batch(tables), _arguments.plan_options(choices, None, workspace)
        if dropout is not None:
            run_options = _with_dropout(run_options, dropout)
        _core.paged_attention(inputs, batch, outputs, options, run_options, stream)

    return attend(call, _arguments.stream(layer[0]), layer, new, scoring, results)


def dense(paged: Callable[..., Array]) -> Callable[..., Array]:
    """Makes `attention` of a `paged_attention`. Its forward pass is always deterministic."""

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
            return paged(layer, None, tables, choices, workspace, scoring, results, dropout)

    return attention


attention = dense(paged_attention)


def attention_backward(
    layer: Group,
    upstream: Group,
    tables: Group,
    choices: Group,
    scoring: Group,
    dropout: Group | None,
    deterministic: bool,
) -> Group:
    (q, k, v, _, _), sink_logits = layer, scoring[3]
    out, lse, d_out, d_lse = upstream
    kind, torch = KINDS[type(q)], sys.modules.get("torch")
    if torch is not None and torch.are_deterministic_algorithms_enabled():
        deterministic = True

    with DENSE_NAMES:
        inputs, run_options = _arguments.inputs(layer), _arguments.run_options(scoring)
        given = export("out", out), export("lse", lse), export("d_out", d_out)
        empty = kind.empty_gradient
        d_q, d_k, d_v = empty("q", q, q), empty("k", k, q), empty("v", v, q)
        d_sinks = None if sink_logits is None else empty("sink_logits", sink_logits, q)
        wanted = kind.export("d_q", d_q), kind.export("d_k", d_k), kind.export("d_v", d_v)
        _core.attention_backward(
            inputs,
            _arguments.batch(tables),
            (*given, export_optional("d_lse", d_lse)),
            (*wanted, export_optional("d_sink_logits", d_sinks)),
            _arguments.plan_options(choices, None, None),
            _with_dropout(run_options, dropout),
            bool(deterministic),
            _arguments.stream(q),
        )
    return tuple([kind.finish(q, x) for x in (d_q, d_k, d_v, d_sinks) if x is not None])


def merge(outs: Array, lses: Array, results: Group) -> Group:
    parts = export("outs", outs), export("lses", lses)
    out, lse = _allocate("outs", outs, shape_of("outs", outs)[1:], results)
    _core.merge(parts, _arguments.outputs(out, lse), _arguments.stream(outs))
    return _finish(outs, out, results[0]), lse if lse is None else _finish(outs, lse, results[1])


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
