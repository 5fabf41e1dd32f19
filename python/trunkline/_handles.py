"""Plans as tensors, since a PyTorch operator cannot take a Python object.

A handle holds a number that no other plan gets. Being a value and not a constant, it lets one
compiled graph serve every plan.
"""

import itertools
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from trunkline import _core


class Entry(np.ndarray[Any, Any]):
    """A handle's memory. So the plan lives for as long as a graph holds any view of its handle."""

    plan: _core.Plan
    stream: Callable[[], int]


_entries: weakref.WeakValueDictionary[int, Entry] = weakref.WeakValueDictionary()
# Not from 0, so that a handle that another process saved finds nothing here.
_numbers = itertools.count(time.time_ns())


def make_handle(torch: Any, plan: _core.Plan, stream: Callable[[], int]) -> Any:
    entry = Entry(1, np.int64)
    entry[0] = number = next(_numbers)
    entry.plan, entry.stream = plan, stream
    _entries[number] = entry
    if not torch.is_inference_mode_enabled():
        return torch.from_numpy(entry)
    # Operators write to handles, which an inference tensor allows only in that mode.
    with torch.inference_mode(False):
        return torch.from_numpy(entry)


def find(handle: Any) -> Entry:
    number = handle.item()
    entry = _entries.get(number)
    if entry is None:
        raise ValueError(
            f"handle {number} belongs to no plan of this process. Keep the plan alive, and pass it "
            "to the compiled function."
        )
    return entry
