"""A GPU driven through PyTorch, which provides CUDA graphs and events."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch

import trunkline as tl
from trunkline._arrays import FLOAT8
from trunkline._collection import without_collection
from trunkline.bench.arrays import Array, HostArray
from trunkline.bench.devices import BenchDevice, Call, Gpu, Limits, Sweep
from trunkline.bench.tensors import TorchArrays, as_tensor

HOPPER_ATTENTION_FLOPS = 650e12
HOPPER_SMS = 132  # the H100 SXM and the H200; cut-down parts cannot reach that peak
LAUNCH_AND_MERGE_SECONDS = 5e-6
LEAST_CALLS_PER_GRAPH = 8  # spreads the cost of the events and of the graph's own launch
LONG_CALLS_PER_TURN = 3
STREAM_BYTES = 2**30
PRODUCT_SIZE = 4096

cuda: Any = torch.cuda  # its graphs and events have no annotations


def _time_with_events(launch: Callable[[], list[Any]], calls: int) -> tuple[float, list[Any]]:
    start, stop = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    launch()  # keeps the GPU busy while the host queues the timed one
    start.record()
    outputs = launch()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3 / calls, outputs


class TorchGpu(Gpu, BenchDevice):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        cuda.set_device(index)
        self.arrays = TorchArrays(self.name)
        gpu = tl.info().gpus[index]
        self._is_whole_hopper = gpu.compute_capability == 90 and gpu.sms >= HOPPER_SMS
        self._has_fp8_products = gpu.kernel == "sm90"
        self._capture_stream = cuda.Stream()  # PyTorch's own stays on the first device it saw

    def put(self, array: Array, copies: int) -> list[Any]:
        return [as_tensor(array).to(self.name, copy=True) for _ in range(copies)]

    def fetch(self, array: Any) -> Array:
        return array

    def sweep(self, calls: Sequence[Call]) -> Sweep:
        for call in calls:
            written = call()  # set-up on first use cannot be captured
            if isinstance(written, torch.Tensor):
                written.fill_(math.nan)  # so that only what the graph writes can pass the check
        calls = list(calls) * -(-LEAST_CALLS_PER_GRAPH // len(calls))
        graph = cuda.CUDAGraph()
        with without_collection(), cuda.graph(graph, stream=self._capture_stream):
            outputs = [call() for call in calls]

        def replay() -> list[Any]:
            graph.replay()
            # Using `calls` here also keeps alive the tensors that the graph points to.
            return outputs[: len(calls)]

        return partial(_time_with_events, replay, len(calls))

    def sweep_long(self, call: Call) -> Sweep:
        """Without a graph, in which a dense call would plan every time."""

        def repeat() -> list[Any]:
            return [call() for _ in range(LONG_CALLS_PER_TURN)]

        return partial(_time_with_events, repeat, LONG_CALLS_PER_TURN)

    def try_limits(self, dtype: str) -> Limits:
        bandwidth = max(moved / sweep()[0] for moved, sweep in self._streams)
        flops = HOPPER_ATTENTION_FLOPS
        if not self._is_whole_hopper:
            flops = 2 * PRODUCT_SIZE**3 / self._product()[0]
        if dtype == FLOAT8 and self._has_fp8_products:
            flops *= 2
        return Limits(bandwidth, flops, LAUNCH_AND_MERGE_SECONDS)

    def repeat(self, array: HostArray, times: int) -> Any:
        return self.put(array, 1)[0].expand(times, *array.shape)

    @cached_property
    def _streams(self) -> list[tuple[int, Sweep]]:
        """A sum and a copy, with the bytes that each moves. Either may come closer to the limit."""
        source = torch.ones(STREAM_BYTES // 4, dtype=torch.float32, device=self.name)
        target = torch.empty_like(source)
        return [
            (source.nbytes, self.sweep([source.sum])),
            (2 * source.nbytes, self.sweep([lambda: target.copy_(source)])),
        ]

    @cached_property
    def _product(self) -> Sweep:
        """On random values, since zeros draw less power and so run at a higher clock."""
        shape = (3, PRODUCT_SIZE, PRODUCT_SIZE)
        a, b, out = torch.randn(shape, dtype=torch.bfloat16, device=self.name)
        return self.sweep([partial(torch.mm, a, b.T, out=out)])
