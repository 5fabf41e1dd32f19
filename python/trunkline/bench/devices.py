"""Where a measurement runs: how arrays get there, how calls are timed, and how fast it can go."""

import os
import platform
import re
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import trunkline as tl
from trunkline import _arrays, _core
from trunkline.bench.arrays import NUMPY, Array, HostArray, aligned_empty
from trunkline.bench.files import UsageError

ROTATION_BYTES = 400_000_000
MAX_COPIES = 4096
# Each is so short that NumPy's threads, still spinning from a check, can spoil several in a row.
PEAK_TRIALS = 32
SHORTEST_TURN_SECONDS = 0.005  # a single call that is shorter is mostly noise

Call = Callable[[], Any]
Sweep = Callable[[], tuple[float, list[Any]]]
"""Makes a series of calls, and returns the seconds per call and what each call returned."""


def copies_for(kv_bytes: int, most: int | None = None) -> int:
    """How many copies of its KV a contestant rotates through, so that no cache holds them."""
    return min(-(-ROTATION_BYTES // kv_bytes), MAX_COPIES, most or MAX_COPIES)


def clock(calls: Sequence[Call]) -> tuple[float, list[Any]]:
    """Takes the median, which leaves out the first call's waking of threads."""
    seconds, outputs = [], []
    for call in calls:
        start = time.perf_counter()
        outputs.append(call())
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), outputs


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    flops_per_second: float
    launch_seconds: float = 0.0

    def floor(self, bytes_moved: int, flops: int) -> float:
        busy = max(bytes_moved / self.bytes_per_second, flops / self.flops_per_second)
        return busy + self.launch_seconds

    @staticmethod
    def best(trials: Sequence["Limits"]) -> "Limits":
        return Limits(
            max(trial.bytes_per_second for trial in trials),
            max(trial.flops_per_second for trial in trials),
            min(trial.launch_seconds for trial in trials),
        )


class Device(ABC):
    name: str
    """As PyTorch spells it."""
    description: str
    memory_bytes: int
    arrays = NUMPY

    @abstractmethod
    def put(self, array: Array, copies: int) -> list[Any]:
        """Copies of one of `arrays`, each in memory of its own."""

    @abstractmethod
    def fetch(self, array: Any) -> Array:
        """The way back from `put`."""

    @abstractmethod
    def sweep(self, calls: Sequence[Call]) -> Sweep: ...

    def sweep_long(self, call: Call) -> Sweep:
        """For a call that takes far longer than its launch."""
        return self.sweep([call])


class BenchDevice(Device):
    """A device on which the whole method can be followed."""

    times_prefill = True

    @abstractmethod
    def try_limits(self, dtype: str) -> Limits:
        """One trial. Noise only slows a trial down, so the best of several is the limit."""

    @abstractmethod
    def repeat(self, array: HostArray, times: int) -> Any:
        """A view of [times, ...] that takes the memory of one array."""


class Cpu(BenchDevice):
    name = "cpu"

    def __init__(self, evicts: bool = False) -> None:
        """`evicts` empties the caches before each turn, for turns with too few copies to do so."""
        info, self._evicts = tl.info(), evicts
        self.description = f"{cpu_model()}, {info.isa}, threads: {info.threads}"
        self.memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def put(self, array: HostArray, copies: int) -> list[Any]:
        # One allocation is large enough for huge pages, as an engine's pool is.
        pool = aligned_empty((copies, *array.shape), array.dtype)
        pool[:] = array
        return list(pool)

    def fetch(self, array: Any) -> HostArray:
        return np.asarray(array)

    def sweep(self, calls: Sequence[Call]) -> Sweep:
        def turn() -> tuple[float, list[Any]]:
            if self._evicts:
                self._uncached.max()
            return clock(calls)

        return turn

    def sweep_long(self, call: Call) -> Sweep:
        def turn() -> tuple[float, list[Any]]:
            seconds, outputs = clock([call])
            if repeats := min(int(SHORTEST_TURN_SECONDS / seconds), 9):
                seconds, outputs = clock([call] * repeats)
            return seconds, outputs[-1:]

        return turn

    def try_limits(self, dtype: str) -> Limits:
        bandwidth = _core.measure_read_bytes_per_second(self._uncached)
        dtype = "bfloat16" if dtype == _arrays.FLOAT8 else dtype
        return Limits(
            bandwidth, max(_core.measure_flops_per_second(dtype) for _ in range(PEAK_TRIALS))
        )

    def repeat(self, array: HostArray, times: int) -> Any:
        return np.broadcast_to(array, (times, *array.shape))

    @cached_property
    def _uncached(self) -> HostArray:
        # Written, because untouched memory is one page of zeros, which any cache holds.
        array = aligned_empty((ROTATION_BYTES // 4,), np.dtype(np.float32))
        array.fill(1)
        return array


class Gpu(Device):
    """A GPU without PyTorch, hence without graphs: times include the launches."""

    def __init__(self, index: int) -> None:
        gpu = tl.info().gpus[index]
        self.index, self.name = index, f"cuda:{index}"
        self.description = f"{gpu.name}, {gpu.sms} SMs, kernel {gpu.kernel}"
        self.memory_bytes = gpu.memory_bytes

    def put(self, array: Array, copies: int) -> list[Any]:
        return [_arrays.to_device(array, self.index) for _ in range(copies)]

    def fetch(self, array: Any) -> Array:
        return array.numpy()

    def sweep(self, calls: Sequence[Call]) -> Sweep:
        (marker,) = self.put(np.zeros(1, np.float32), 1)

        def timed() -> tuple[float, list[Any]]:
            self.fetch(marker)  # a copy to the host waits for all earlier work
            start = time.perf_counter()
            outputs = [call() for call in calls]
            self.fetch(marker)
            return (time.perf_counter() - start) / len(calls), outputs

        return timed


def usable_gpus() -> list[int]:
    return [index for index, gpu in enumerate(tl.info().gpus) if gpu.supported]


def choose_device(requested: str | None) -> str:
    """Returns cpu or cuda:N, for a command that drives a GPU through PyTorch."""
    gpus = usable_gpus()
    if requested == "cpu" or not (requested or (gpus and _torch_sees_gpus())):
        return "cpu"
    number = (requested or "").partition(":")[2]
    index = int(number) if number else min(gpus, default=0)
    if index not in gpus:
        raise UsageError(f"cuda:{index} is not a GPU that this build can use; see `trunkline info`")
    if not _torch_sees_gpus():
        raise UsageError(f"cuda:{index} needs PyTorch with CUDA: pip install torch")
    return f"cuda:{index}"


def _torch_sees_gpus() -> bool:
    if not find_spec("torch"):
        return False
    import torch

    return torch.cuda.is_available()


def cpu_model() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text() if cpuinfo.exists() else "")
    return model[1] if model else platform.machine()
