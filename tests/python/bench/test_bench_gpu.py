"""The GPU's timing, with stand-ins for its graphs and events."""

import json
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import trunkline as tl
from shapes import FORESTS, assert_features_run, shape, time_training
from trunkline.bench import (
    command,
    planning,
    race,
    torch_gpu,
    torch_kernels,
)
from trunkline.bench.tensors import TorchArrays
from trunkline.cli import main


class PretendCuda:
    """Graphs that hold back the calls of plans, and a clock that replays and prefills move."""

    def __init__(self, monkeypatch):
        self.capturing, self.milliseconds, self.drops_runs = None, 0, False
        for name, milliseconds in {"run": 0.01, "update": 0.02}.items():
            monkeypatch.setattr(tl.Plan, name, self.recorded(getattr(tl.Plan, name), milliseconds))
        forward = (tl, "attention"), (torch.nn.functional, race.PUBLIC_ATTENTION)
        for module, name in (*forward, (tl, "attention_backward"), (torch.autograd, "grad")):
            monkeypatch.setattr(module, name, self.long(getattr(module, name)))

    def long(self, function):
        def call(*arguments, **options):
            self.milliseconds += 5
            return function(*arguments, **options)

        return call

    def recorded(self, method, milliseconds):
        def call(*arguments, **options):
            if self.capturing is None:
                return method(*arguments, **options)
            if not (self.drops_runs and "out" in options):
                self.capturing.append((partial(method, *arguments, **options), milliseconds))
            return options.get("out")

        return call

    def CUDAGraph(self):
        def replay():
            for call, _ in calls:
                call()
            self.milliseconds += sum(milliseconds for _, milliseconds in calls) or 8

        calls = []
        return SimpleNamespace(calls=calls, replay=replay)

    @contextmanager
    def graph(self, graph, stream):
        self.capturing = graph.calls
        yield
        self.capturing = None

    def Event(self, enable_timing):
        event = SimpleNamespace(synchronize=tuple, elapsed_time=lambda stop: stop.at - event.at)
        event.record = lambda: setattr(event, "at", self.milliseconds)
        return event

    def Stream(self):
        return None

    def set_device(self, index):
        self.device = index


@pytest.fixture
def pretend_gpu(monkeypatch):
    """The GPU's side of the benchmark, with the CPU's memory and kernels."""
    cuda = PretendCuda(monkeypatch)
    cuda.gpu = SimpleNamespace(name="X", sms=132, compute_capability=90, kernel="sm90")
    cuda.gpu.memory_bytes = 10**9

    def open_device(*_):
        with monkeypatch.context() as patch:
            patch.setattr(tl, "info", lambda: SimpleNamespace(gpus=[cuda.gpu]))
            device = torch_gpu.TorchGpu(0)
        device.name, device.arrays = "cpu:0", TorchArrays("cpu")
        return device

    monkeypatch.setattr(command, "_open_device", open_device)
    monkeypatch.setattr(torch_gpu, "cuda", cuda)
    monkeypatch.setattr(torch_gpu, "STREAM_BYTES", 4000)
    monkeypatch.setattr(torch_gpu, "PRODUCT_SIZE", 10)
    monkeypatch.setattr(torch_kernels, "GPU_KERNELS", torch_kernels.CPU_KERNELS)
    return cuda


@pytest.mark.parametrize(
    ("capability", "sms", "peak"), [(90, 132, 650e12), (90, 78, 2e6), (100, 148, 2e6)]
)
def test_a_gpu_is_timed_by_its_graphs(capability, sms, peak, bench, pretend_gpu):
    pretend_gpu.gpu.compute_capability, pretend_gpu.gpu.sms = capability, sms
    status, text, record = bench([shape("tree", FORESTS["tree"])])
    (result,) = record["results"]
    assert (status, len(result["timings"])) == (0, 4)
    assert "Every timed output matches" in text
    assert result["timings"]["trunkline"]["seconds"] == pytest.approx(10e-6)
    assert result["planning_seconds"] == pytest.approx(20e-6)
    limits = {"bytes_per_second": 8e6, "flops_per_second": peak, "launch_seconds": 5e-6}
    assert result["limits"] == pytest.approx(limits)


@pytest.mark.filterwarnings("ignore::UserWarning")  # the CPU has no cuDNN
def test_prefill_on_a_gpu_is_timed_without_a_graph(bench, pretend_gpu):
    *_, bf16, _, fp8 = assert_features_run(bench)
    assert [timing["seconds"] for timing in bf16["timings"].values()] == pytest.approx([5e-3] * 2)
    assert fp8["limits"]["flops_per_second"] == 2 * bf16["limits"]["flops_per_second"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_gpu_also_times_the_deterministic_backward_pass(bench, pretend_gpu):
    assert time_training(bench) == {race.OURS, race.DETERMINISTIC, race.PER_REQUEST}


def test_a_graph_that_writes_nothing_is_wrong(bench, pretend_gpu):
    pretend_gpu.drops_runs = True
    status, text, _ = bench([shape("tree", FORESTS["tree"])], "--no-peers")
    assert status == 1
    assert "tree: trunkline is WRONG" in text


def test_planning_on_a_gpu_is_timed_as_a_replay(pretend_gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(planning, "BATCHES", {"a small tree": FORESTS["tree"][0]})
    assert main(["bench", "--planning", "--json", str(tmp_path / "out.json")]) == 0
    costs = json.loads((tmp_path / "out.json").read_text())["costs"]
    replayed = [cost["seconds"] for cost in costs if cost["call"] == planning.REPLAYED_UPDATE]
    assert replayed == pytest.approx([20e-6])


def test_gpu_contestants_are_right(bench, cuda):
    shapes = [shape("gaps", FORESTS["gaps_in_levels"], qk_dim=128, v_dim=128)]
    status, text, _ = bench(shapes, "--device", cuda)
    assert status == 0
    assert "Every timed output matches" in text
    assert "left out" not in text
