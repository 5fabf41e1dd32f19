"""Where appended tokens go, found on the caches' device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from trunkline.compat._flash.tokens import can_read


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    table: Tensor | None
    batch_idx: Tensor | None
    leftpad: Tensor | None

    def room(self) -> int:
        """In tokens, for each request."""
        return self.k.shape[1] * (1 if self.table is None else self.table.shape[1])


def find_slots(cache: Cache, lengths: Tensor, request: Tensor, index: Tensor) -> Tensor:
    """For `tl.append`, given each request's length so far and what `locate` says of the tokens.

    A token that has no place gets a slot past the end, which the CPU refuses and a GPU skips.
    """
    pages, page_size = cache.k.shape[:2]
    is_padding = index < 0
    faults = []

    def within(what: str, values: Tensor, stop: int, remedy: str) -> Tensor:
        safe = values.clamp(0, stop - 1)
        fault = ((values < 0) | (values >= stop)) & ~is_padding
        if can_read(fault) and fault.any():
            raise ValueError(
                f"{what} {int(values[fault][0])} for a new token of request "
                f"{int(request[fault][0])}, but there are only {stop}. {remedy}"
            )
        faults.append(fault)
        return safe.long()

    place = within(
        "cache_seqlens gives place",
        lengths[request] + index,
        cache.room(),
        "Correct cache_seqlens, or use a longer cache or a wider table.",
    )
    row = request if cache.batch_idx is None else cache.batch_idx[request]
    rows = pages if cache.table is None else cache.table.shape[0]
    page = within("cache_batch_idx gives row", row, rows, "Give each request a row of the cache.")
    if cache.table is not None:
        entry = cache.table[page, place // page_size]
        page = within("The page table gives page", entry, pages, "Give the request a page there.")
    slots = page * page_size + place % page_size
    for fault in faults:
        slots = slots.masked_fill(fault, pages * page_size)
    return slots.masked_fill(is_padding, -1).flatten()


@contextmanager
def undone_on_error(cache: Cache, slots: Tensor) -> Iterator[None]:
    """For CPU tensors. Attention checks its arguments only after the append has written."""
    slots = slots[slots >= 0]
    places = slots // cache.k.shape[1], slots % cache.k.shape[1]
    # As bytes, since not every PyTorch can index FP8.
    memories = [tensor.view(torch.uint8) for tensor in (cache.k, cache.v)]
    saved = [memory[places] for memory in memories]
    try:
        yield
    except Exception:
        for memory, rows in zip(memories, saved, strict=True):
            memory[places] = rows
        raise
