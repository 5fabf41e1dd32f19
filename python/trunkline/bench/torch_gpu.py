"""A GPU driven through PyTorch, which provides CUDA graphs and events."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from trunkline.bench.case import HostArray
from trunkline.bench.devices import BenchDevice, Call, Gpu, Limits, Sweep

HOPPER_ATTENTION_FLOPS = 650e12
LAUNCH_AND_MERGE_SECONDS = 5e-6
LEAST_CALLS_PER_GRAPH = 8  # spreads the cost of the events and of the graph's own launch


def as_tensor(array: HostArray) -> torch.Tensor:
    """Goes by way of bytes, since PyTorch does not know NumPy's bfloat16."""
    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))


class TorchGpu(Gpu, BenchDevice):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        torch.cuda.set_device(index)

    def put(self, array: HostArray, copies: int) -> list[Any]:
        first = as_tensor(array).to(self.name)
        return [first, *(first.clone() for _ in range(copies - 1))]

    def fetch(self, array: Any) -> HostArray:
        return np.asarray(array.float().cpu())

    def sweep(self, calls: Sequence[Call]) -> Sweep:
        for call in calls:
            call()  # set-up on first use cannot be captured
        calls = list(calls) * -(-LEAST_CALLS_PER_GRAPH // len(calls))
        cuda: Any = torch.cuda  # its graphs and events have no annotations
        graph = cuda.CUDAGraph()
        with cuda.graph(graph):
            outputs = [call() for call in calls]

        def timed() -> tuple[float, list[Any]]:
            start, stop = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
            graph.replay()  # keeps the GPU busy while the host queues the timed replay
            start.record()
            graph.replay()
            stop.record()
            stop.synchronize()
            # Using `calls` here also keeps alive the tensors that the graph points to.
            return start.elapsed_time(stop) / 1e3 / len(calls), outputs

        return timed

    def try_limits(self, dtype: str) -> Limits:
        bandwidth = max(moved / sweep()[0] for moved, sweep in self._streams)
        return Limits(bandwidth, HOPPER_ATTENTION_FLOPS, LAUNCH_AND_MERGE_SECONDS)

    def repeat(self, array: HostArray, times: int) -> Any:
        return self.put(array, 1)[0].expand(times, *array.shape)

    @cached_property
    def _streams(self) -> list[tuple[int, Sweep]]:
        """A sum and a copy, with the bytes that each moves. Either may come closer to the limit."""
        source = torch.ones(2**28, device=self.name)
        target = torch.empty_like(source)
        return [
            (source.nbytes, self.sweep([source.sum])),
            (2 * source.nbytes, self.sweep([lambda: target.copy_(source)])),
        ]
