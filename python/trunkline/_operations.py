"""The calls that need no plan."""

import sys

import numpy as np

from trunkline._arguments import Scale
from trunkline._arrays import LISTS, Array
from trunkline._routing import calls_for, is_tensor


def merge(outs: Array, lses: Array, *, out: Array | None = None) -> tuple[Array, Array]:
    """Combines attention over disjoint sets of keys into attention over their union.

    PyTorch's autograd differentiates both results in `outs` and `lses`.

    Args:
        outs: [parts, tokens, heads, dim], or a list of the parts, which is then stacked. Here and
            below, [batch, seq] may stand for [tokens].
        lses: float32 [parts, tokens, heads], or a list, in natural log. A part with an infinite LSE
            is empty: its output is ignored, and its gradients are zero.
        out: Where to write the result, in any floating dtype. None: a new array like `outs`.

    Returns:
        (out [tokens, heads, dim], lse [tokens, heads]).
    """
    if isinstance(outs, LISTS) or isinstance(lses, LISTS):
        outs, lses = _stacked("outs", outs), _stacked("lses", lses)
    # The compiler of PyTorch 2.6 finds no methods with `hasattr`.
    if getattr(outs, "ndim", None) == 5 and (is_tensor(lses) or hasattr(lses, "reshape")):
        return _merge_sequences(outs, lses, out)
    result, lse = calls_for(outs, (outs, lses)).merge(outs, lses, (out, None, True))
    return result, lse


def _stacked(name: str, parts: Array) -> Array:
    if not isinstance(parts, LISTS):
        return parts
    library = sys.modules["torch"] if parts and is_tensor(parts[0]) else np
    kind = np.ndarray if library is np else library.Tensor
    if not parts or not all(isinstance(x, kind) and x.shape == parts[0].shape for x in parts):
        raise TypeError(
            f"{name} is a list, but not of one or more PyTorch tensors or NumPy arrays of one "
            "shape. Give such a list, or stack the parts first."
        )
    return library.stack(parts)


def _merge_sequences(outs: Array, lses: Array, out: Array | None) -> tuple[Array, Array]:
    parts, batch, seq, heads, dim = shape = tuple(outs.shape)
    for name, array, needed in (("lses", lses, shape[:-1]), ("out", out, shape[1:])):
        if array is not None and tuple(array.shape) != needed:
            raise ValueError(f"{name} has shape {list(array.shape)}. Give it {list(needed)}.")
    rows = batch * seq, heads
    flat = None if out is None else out.reshape(*rows, dim)
    result, lse = merge(outs.reshape(parts, *rows, dim), lses.reshape(parts, *rows), out=flat)
    result, lse = result.reshape(shape[1:]), lse.reshape(shape[1:-1])
    if out is None:
        return result, lse
    out[...] = result  # which does nothing unless `reshape` had to copy
    return out, lse


def append(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    *,
    k_scale: Scale = None,
    v_scale: Scale = None,
    rotary_cos: Array | None = None,
    rotary_sin: Array | None = None,
    rotary_interleaved: bool = False,
    positions: Array | None = None,
) -> None:
    """Writes new tokens into the caches, converting them to the caches' dtype.

    Args:
        k: [tokens, kv_heads, qk_dim].
        v: [tokens, kv_heads, v_dim]. Where `v_cache` is the view `k_cache[..., :v_dim]`, this must
            be the view `k[..., :v_dim]`.
        k_cache: [pages, page_size, kv_heads, qk_dim].
        v_cache: [pages, page_size, kv_heads, v_dim].
        slots: [tokens], on the caches' device: page * page_size + offset, or negative to skip
            the token. A slot past the end is an error on the CPU, and is skipped on a GPU.
        k_scale, v_scale: The values are divided by these: a number, or a float32 array that
            broadcasts to [1, kv_heads]. FP8 then saturates at 448. A latent has only `k_scale`.
        rotary_cos, rotary_sin, rotary_interleaved, positions: As in `rotate`. They turn k before
            it is stored; of a latent, the columns beyond V.
    """
    rotary = rotary_cos, rotary_sin, rotary_interleaved, positions
    calls_for(k_cache).append((k, v), (k_cache, v_cache), slots, (k_scale, v_scale), rotary)


def rotate(
    x: Array,
    rotary_cos: Array,
    rotary_sin: Array,
    positions: Array,
    *,
    rotary_interleaved: bool = False,
    out: Array | None = None,
) -> Array:
    """A rotary embedding: each pair (a, b) of columns becomes (a cos - b sin, b cos + a sin).

    Args:
        x: [tokens, heads, dim]. Columns from rotary_dim on are copied as they are.
        rotary_cos, rotary_sin: [max_positions, rotary_dim / 2], in any floating dtype of 16 or
            32 bits.
        positions: [tokens], rows of the tables, on x's device. One outside them is an error on
            the CPU, and gives NaN on a GPU.
        rotary_interleaved: Pairs are (2i, 2i + 1), and not (i, i + rotary_dim / 2).
        out: Where to write the result. It may be x itself. None: a new array like x.
    """
    return calls_for(x).rotate(x, (rotary_cos, rotary_sin, rotary_interleaved, positions), out)
