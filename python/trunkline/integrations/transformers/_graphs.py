"""Replaying a model's step as a CUDA graph."""

import threading
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from trunkline._collection import without_collection

Run = Callable[[], Tensor]

_side_streams = threading.local()  # kept, since cuBLAS holds a workspace for each that it has met
# PyTorch allows one capture at a time, and the watch for waits changes state of the whole process.
_one_at_a_time = threading.Lock()


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def run_and_capture(run: Run, device: torch.device) -> tuple[Tensor, Run | None]:
    """Returns the result of one run, and a function that repeats it, if a graph can hold it."""
    with _one_at_a_time, torch.cuda.device(device):
        caller, fresh = torch.cuda.current_stream(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
        side = vars(_side_streams).setdefault(str(device), fresh)
        side.wait_stream(caller)
        try:
            # Libraries set up their workspaces for each stream, which they cannot while capturing.
            with torch.cuda.stream(side):
                result, has_waited = _run_watching_for_waits(run)
                result.record_stream(caller)
                return result, None if has_waited else _capture(run)
        finally:
            caller.wait_stream(side)


def _run_watching_for_waits(run: Run) -> tuple[Tensor, bool]:
    """A wait, as in the routing of many MoE layers, would break off a capture halfway."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = run()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return result, any("called a synchronizing" in str(each.message) for each in caught)


def _capture(run: Run) -> Run | None:
    # `torch.cuda.graph` would also collect garbage and empty the allocator's cache, on each call.
    graph = torch.cuda.CUDAGraph()
    try:
        with without_collection():
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                result = run()
            finally:
                graph.capture_end()
    except RuntimeError as error:
        warnings.warn(
            f"The model's step cannot be captured as a CUDA graph, and runs eagerly: {error}. "
            "Pass disable_compile=True to skip the attempt.",
            stacklevel=2,
        )
        return None

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay
