from collections.abc import Sequence
from typing import Any

__version__: str

_Group = tuple[object, ...]

class PlanStats:
    requests: int
    query_tokens: int
    kv_bytes_read: int
    kv_bytes_saved: int
    shared_nodes: int
    declined_nodes: int
    work_items: int
    workers: int
    workspace_bytes: int
    kernel: str

class GpuInfo:
    name: str
    compute_capability: int
    sms: int
    memory_bytes: int
    supported: bool

class Info:
    version: str
    isa: str
    isas: list[str]
    threads: int
    cuda_built: bool
    gpus: list[GpuInfo]

class BFloat16Bits:
    def __init__(self, array: object, /) -> None: ...

class Allocation:
    def __init__(self, shape: Sequence[int], dtype: str, gpu: int | None) -> None: ...
    def dlpack(self) -> Any: ...
    def write(self, source: object, /) -> None: ...
    def read(self, target: object, /) -> None: ...

class Plan:
    def __init__(self, inputs: _Group, batch: _Group, options: _Group, stream: int, /) -> None: ...
    def update(self, batch: _Group, stream: int, /) -> None: ...
    def run(self, inputs: _Group, outputs: _Group, scale: float | None, stream: int) -> None: ...
    def stats(self) -> PlanStats: ...
    def describe(self) -> str: ...

def paged_attention(
    inputs: _Group,
    batch: _Group,
    outputs: _Group,
    options: _Group,
    scale: float | None,
    stream: int,
) -> None: ...
def merge(parts: _Group, outputs: _Group, stream: int, /) -> None: ...
def append(arrays: _Group, stream: int, /) -> None: ...
def inspect(name: str, array: object) -> tuple[tuple[int, ...], str, int | None]: ...
def info() -> Info: ...
def set_num_threads(threads: int) -> None: ...
def set_isa(isa: str | None) -> None: ...
def measure_read_bytes_per_second(memory: object, /) -> float: ...
def measure_flops_per_second(dtype: str, /) -> float: ...
