"""Turning a cascade's levels back into one row of pages for each request."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from trunkline.compat.flashinfer._table import Table

_Vector = NDArray[np.int64]


class _Outline(NamedTuple):
    """A level on the host, without its page ids."""

    indptr: _Vector
    last_page_len: _Vector
    lengths: _Vector
    qo_indptr: _Vector
    entries: int

    def is_sound(self) -> bool:
        """A level that is not stays on its own, where its plan names the fault."""
        rise = all((np.diff(offsets) >= 0).all() for offsets in (self.indptr, self.qo_indptr))
        in_range = 0 <= self.indptr[0] <= self.indptr[-1] <= self.entries
        in_range = in_range and (self.lengths >= 0).all()
        return bool(rise and in_range and self.qo_indptr[0] == 0 < self.qo_indptr[-1])


def join_levels(
    levels: Sequence[Table], page_size: int, causal: bool, device: torch.device
) -> list[Table]:
    """Levels with the same result, where the last has taken in all that can go before its pages.

    Both that and the size of its table depend on the offsets, so this waits for any on a GPU.
    """
    *uppers, last = outlines = [_outline(level, page_size) for level in levels]
    # With fewer keys than queries, a causal mask would reach back into the joined pages.
    would_mask_prefix = causal and (last.lengths < np.diff(last.qo_indptr) - 1).any()
    if would_mask_prefix or not last.is_sound():
        return list(levels)
    owners = {
        index: groups
        for index, upper in enumerate(uppers)
        if (groups := _prefix_groups(upper, last, page_size)) is not None
    }
    if not owners:
        return list(levels)
    apart = [level for index, level in enumerate(levels[:-1]) if index not in owners]
    owners[len(uppers)] = np.arange(len(last.last_page_len))

    # Each request's row is one segment of each level's indices.
    starts, counts, base = [], [], 0
    for index, groups in owners.items():
        level = outlines[index]
        starts.append(base + level.indptr[groups])
        counts.append(np.diff(level.indptr)[groups])
        base += level.entries
    pages = torch.cat([levels[index].indices.to(device) for index in owners])
    indices = _gather(pages, np.stack(starts, 1).ravel(), np.stack(counts, 1).ravel())
    indptr = np.append(0, np.sum(counts, 0).cumsum())
    last_page_len = np.where(counts[-1] > 0, last.last_page_len, page_size)
    joined = Table(
        torch.from_numpy(indptr), indices, torch.from_numpy(last_page_len), levels[-1].qo_indptr
    )
    return [*apart, joined]


def _outline(level: Table, page_size: int) -> _Outline:
    arrays: Any = level.indptr, level.last_page_len, level.qo_indptr
    indptr, last_page_len, qo_indptr = (array.cpu().long() for array in arrays)
    lengths = Table(indptr, level.indices, last_page_len).lengths(page_size)
    return _Outline(
        indptr.numpy(),
        last_page_len.numpy(),
        lengths.numpy(),
        qo_indptr.numpy(),
        len(level.indices),
    )


def _prefix_groups(upper: _Outline, last: _Outline, page_size: int) -> _Vector | None:
    """For each request of `last`, its group in `upper`, if each group can be a prefix."""
    if not upper.is_sound() or upper.qo_indptr[-1] != last.qo_indptr[-1]:
        return None
    has_partial_page = ((np.diff(upper.indptr) > 0) & (upper.last_page_len != page_size)).any()
    cuts_a_request = not np.isin(upper.qo_indptr, last.qo_indptr).all()
    if has_partial_page or cuts_a_request:
        return None
    return np.searchsorted(upper.qo_indptr[:-1], last.qo_indptr[:-1], "right") - 1


def _gather(pages: torch.Tensor, starts: _Vector, counts: _Vector) -> torch.Tensor:
    """The segments of `pages`, one after another. The long vectors are made where the pages are."""
    total = int(counts.sum())
    segments = np.stack([starts - (counts.cumsum() - counts), counts])
    shifts, repeats = torch.from_numpy(segments).to(pages.device)
    positions = torch.arange(total, device=pages.device)
    return pages[positions + shifts.repeat_interleave(repeats, output_size=total)]
