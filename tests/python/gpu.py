"""Graphs and stalls, for the tests that have a GPU."""

import torch


def capture(function):
    """Returns a function that replays the GPU work of `function`, and returns its results."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()

    def replay():
        graph.replay()
        return results

    return replay


def stall(cycles=100_000_000):
    """Keeps the current stream busy for tens of milliseconds, so that the host runs ahead."""
    torch.cuda._sleep(cycles)


def without_waiting(function):
    """Calls `function`, and asserts that it returned while earlier GPU work was still running."""
    for _ in range(2):  # loading a kernel or growing a memory pool may wait
        function()
    torch.cuda.synchronize()
    stall(1_000_000_000)
    stall_is_over = torch.cuda.Event()
    stall_is_over.record()
    results = function()
    assert not stall_is_over.query()
    return results
