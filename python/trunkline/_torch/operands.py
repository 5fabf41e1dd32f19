"""Arguments in the types that an operator's schema has."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from trunkline._arguments import Group
from trunkline._arrays import LISTS, Array, refuse_gradients


def indices(array: Array | None) -> Tensor | None:
    if array is None or isinstance(array, Tensor):
        return array
    # A copy, since autograd would not notice a change to a NumPy array that it has saved.
    tensor = torch.as_tensor(array, device="cpu").clone()
    return tensor if tensor.numel() else tensor.long()


def tables(arrays: Group) -> Group:
    return tuple([None if array is None else indices(array) for array in arrays])


def unboxed(value: object) -> object:
    """Dynamo takes a NumPy number, such as 1 / np.sqrt(dim), for an array."""
    return float(value) if isinstance(value, (np.ndarray, np.generic)) and not value.ndim else value


def dropout(group: Group | None, q: Tensor) -> Group:
    if group is None:
        return 0.0, None
    probability, key = group
    refuse_gradients(("dropout",), group)
    if isinstance(key, LISTS):
        whole = int, np.integer, torch.SymInt
        if len(key) != 2 or not all(isinstance(x, whole) and 0 <= x < 2**64 for x in key):
            raise ValueError(
                f"dropout_key is {key}. Give two integers (seed, offset) from 0 to 2^64 - 1."
            )
        # Filled on the device, since a copy from the host would wait for the stream.
        signed = [int(number) - 2**64 if number >= 2**63 else number for number in key]
        key = torch.stack([q.new_full((), number, dtype=torch.int64) for number in signed])
    return unboxed(probability), key


def gradient_groups(
    layer: Group, batch: Group, choices: Group, scoring: Group, dropping: Group | None
) -> Group:
    """What the operators of both passes take, in `gradient_operators`."""
    scale, softcap, alibi_slopes, sink_logits = scoring[:4]
    return (
        (*layer[:3], sink_logits),
        tables(batch),
        choices,
        (unboxed(scale), unboxed(softcap), alibi_slopes),
        dropout(dropping, layer[0]),
    )
