"""Cuts a plan's ranges into pieces, and stacks pieces of like size for batched matrix products."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trunkline import _core

# The float32 values of a batch's rows, and as many of its K, V and scores. A CPU wants them in its
# cache, and an accelerator wants few launches.
CPU_VALUES, ACCELERATOR_VALUES = 2**20, 2**25
# A causal prefill skips hidden keys only piece by piece.
MAX_ROWS = 256

Integers = NDArray[np.int64]


class Ranges:
    """`PlanRanges` of the C++ API."""

    def __init__(self, plan: _core.Plan) -> None:
        rows, ranges, self.slots = (np.frombuffer(part, np.int64) for part in plan.ranges())
        self.token, self.own_slot, self.visible_begin, self.visible_end = rows.reshape(-1, 4).T
        self.each: list[list[int]] = ranges.reshape(-1, 6).tolist()


@dataclass(frozen=True)
class Budget:
    values: int
    q_heads: int
    row_values: int
    """Of a query token's q and output."""
    key_values: int
    """Of a token's K and V."""

    def most_rows(self) -> int:
        return max(self.values // self.row_values, 1)

    def most_keys(self, rows: int) -> int:
        return max(self.values // (self.key_values + rows * self.q_heads), 1)


class Batch(NamedTuple):
    """Pieces that have no query token in common, padded to one size."""

    pieces: int
    tokens: Tensor
    """[pieces * rows], in q, from 1. Padding is 0."""
    slots: Tensor
    """[pieces * keys]. Padding repeats a piece's last slot, since any other may hold NaN."""
    visible: Tensor | None
    """[2, pieces, rows, 1, 1]: the begin and end of the keys that a row sees. None: all of them."""


class _Piece(NamedTuple):
    first_row: int
    rows: int
    begin: int
    keys: int
    first_slot: int


def make_batches(ranges: Ranges, budget: Budget, device: torch.device) -> list[Batch]:
    alike: defaultdict[object, list[_Piece]] = defaultdict(list)
    for turn, piece in _cut(ranges, budget):
        # Padding then at most doubles either side.
        alike[turn, (piece.rows - 1).bit_length(), (piece.keys - 1).bit_length()].append(piece)
    batches = []
    for pieces in alike.values():
        rows, keys = max(piece.rows for piece in pieces), max(piece.keys for piece in pieces)
        count = max(min(budget.most_rows() // rows, budget.most_keys(rows) // keys), 1)
        pieces.sort(key=lambda piece: piece.keys)
        for first in range(0, len(pieces), count):
            batches.append(_stack(pieces[first : first + count], ranges, device))
    return batches


def _cut(ranges: Ranges, budget: Budget) -> Iterator[tuple[object, _Piece]]:
    """Each piece comes with its turn. Those of one turn have no query token in common."""
    most_rows = min(budget.most_rows(), MAX_ROWS)
    visible_begin, visible_end = ranges.visible_begin.tolist(), ranges.visible_end.tolist()
    for rows_begin, rows_end, begin, end, first_slot, round_ in ranges.each:
        for first_row, rows in _even_parts(rows_begin, rows_end, most_rows):
            seen_begin = max(begin, min(visible_begin[first_row : first_row + rows]))
            seen_end = min(end, max(visible_end[first_row : first_row + rows]))
            parts = _even_parts(seen_begin, seen_end, budget.most_keys(rows))
            for part, (start, keys) in enumerate(parts):
                piece = _Piece(first_row, rows, start, keys, first_slot + start - begin)
                yield (round_, part), piece


def _even_parts(begin: int, end: int, most: int) -> list[tuple[int, int]]:
    """Where each starts, and its size."""
    if end <= begin:
        return []
    count = -((begin - end) // most)
    size = -((begin - end) // count)
    return [(start, min(size, end - start)) for start in range(begin, end, size)]


def _stack(pieces: list[_Piece], ranges: Ranges, device: torch.device) -> Batch:
    first_row, rows, begin, keys, first_slot = np.array(pieces).T[..., None]
    row_numbers, key_numbers = np.arange(rows.max()), np.arange(keys.max())
    row = first_row + np.minimum(row_numbers, rows - 1)
    token = np.where(row_numbers < rows, ranges.token[row] + 1, 0)
    slots = ranges.slots[first_slot + np.minimum(key_numbers, keys - 1)]
    visible = (np.stack([ranges.visible_begin[row], ranges.visible_end[row]]) - begin).clip(0, keys)
    hides_keys = visible[0].max() > 0 or visible[1].min() < len(key_numbers)
    return Batch(
        len(pieces),
        to_device(token.ravel(), device),
        to_device(slots.ravel(), device),
        to_device(visible[..., None, None], device) if hides_keys else None,
    )


def to_device(indices: Integers, device: torch.device) -> Tensor:
    return torch.from_numpy(indices).to(device)
