"""The CPU as a device that we have no kernels for."""

from typing import Any

import trunkline as tl
from trunkline.bench.arrays import HostArray
from trunkline.bench.devices import Cpu, cpu_model
from trunkline.bench.tensors import as_tensor


class FallbackCpu(Cpu):
    times_prefill = False  # whose arrays stay NumPy's, and so would reach our own kernels

    def __init__(self, evicts: bool) -> None:
        super().__init__(evicts)
        self.description = f"{cpu_model()}, PyTorch's operations, threads: {tl.info().threads}"
        tl.force_fallback()

    def put(self, array: HostArray, copies: int) -> list[Any]:
        return [as_tensor(copy) for copy in super().put(array, copies)]

    def fetch(self, array: Any) -> HostArray:
        return super().fetch(array.float())
