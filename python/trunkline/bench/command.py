"""`trunkline bench`: checks the options, measures, and reports."""

import json
import textwrap
from argparse import Namespace
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tqdm import tqdm

import trunkline as tl
from trunkline import _pretrained
from trunkline.bench import report, sweep, workloads
from trunkline.bench.case import DTYPES
from trunkline.bench.devices import BenchDevice, Cpu, choose_device
from trunkline.bench.files import UsageError, require_writable, writing
from trunkline.bench.forest import PAGE_TOKENS
from trunkline.bench.measure import Method, Result, measure
from trunkline.bench.options import settle
from trunkline.bench.planning import planning_costs
from trunkline.bench.race import OURS, UNSHARED, CannotRun, require_supported
from trunkline.bench.replay import Engine, Replay
from trunkline.bench.trace import read_trace
from trunkline.bench.workloads import Workload

INSTALL_EXTRAS = "pip install 'trunkline[bench]'"


@dataclass
class Run:
    options: Namespace
    device: BenchDevice
    method: Method
    results: list[Result] = field(default_factory=list)
    record: dict[str, Any] = field(default_factory=dict)
    """What --json writes."""


def bench(options: Namespace) -> int:
    settle(options)
    _check_outputs(options)
    has_torch = find_spec("torch") is not None
    device = _open_device(options)
    if options.model:
        return _bench_model(options, device)
    with_peers = has_torch and not options.no_peers
    method = Method(
        options.dtype, options.rounds, with_peers, options.batch_invariant, options.page_size
    )
    run = Run(options, device, method)
    title = f"{device.description}, {f'seed {options.seed}' if options.sweep else options.dtype}"
    if options.page_size:
        title += f", pages of {options.page_size}"
    if options.batch_invariant:
        title += ", batch-invariant"
    run.record.update(
        version=tl.__version__,
        hardware=device.description,
        dtype=None if options.sweep else options.dtype,
        batch_invariant=options.batch_invariant,
    )
    if with_peers and not options.planning:
        run.record["pytorch"] = _match_torch_threads()
        title += f", PyTorch {run.record['pytorch']}"

    mode = _planning if options.planning else _trace if options.trace else _workloads
    sections = mode(run)
    if not (has_torch or options.no_peers or options.planning):
        sections.append(f"To compare with PyTorch, or to measure a GPU: {INSTALL_EXTRAS}")
    try:
        print(f"trunkline {tl.__version__} on {title}", *sections, sep="\n\n")
    finally:
        _save(run, title)
    right = all(result.is_right for result in run.results)
    return 0 if right and (run.results or options.planning) else 1


def _bench_model(options: Namespace, device: BenchDevice) -> int:
    _pretrained.require_transformers()
    versions = {"pytorch": _match_torch_threads(), "transformers": version("transformers")}
    from trunkline.bench.model import ModelBench

    options.dtype = options.dtype or _pretrained.default_dtype(device.name)
    run = ModelBench(options, device)
    run.run()
    title = (
        f"trunkline {tl.__version__} on {device.description}, {options.dtype}, "
        f"PyTorch {versions['pytorch']}, transformers {versions['transformers']}"
    )
    record = {"version": tl.__version__, "hardware": device.description, "dtype": options.dtype}
    try:
        print(title, *run.sections(), sep="\n\n")
    finally:
        _write_json(options.json, record | versions | run.record())
    return 0 if run.is_right else 1


def _write_json(path: Path | None, record: dict[str, Any]) -> None:
    if path:
        with writing(path):
            path.write_text(_as_json(record), encoding="utf-8")


def _save(run: Run, title: str) -> None:
    """One output that fails does not cost a finished run its others."""
    options = run.options
    try:
        _write_json(options.json, run.record)
    finally:
        if options.plot and run.results:
            from trunkline.bench.plot import save_plot

            save_plot(run.results, title, options.plot)


def _workloads(run: Run) -> list[str]:
    options = run.options
    if options.sweep:
        numbers = options.draw or sweep.numbers(options.sweep, options.kind)
        drawn = [sweep.draw(number, options.seed, run.device.name == "cpu") for number in numbers]
        return _measure_all(run, drawn) + report.worst_tables(run.results)
    known = workloads.load(options.workloads or workloads.PACKAGED)
    if options.names or options.suite:
        return _measure_all(run, workloads.select(known, options.names, options.suite))
    if options.workloads:
        return _measure_all(run, known)
    if run.device.name == "cpu":  # whose other suites take minutes
        return _measure_all(run, workloads.select(known, [], ["cpu"]))
    return _measure_all(run, [w for w in known if w.suite.startswith("gpu")])


def _trace(run: Run) -> list[str]:
    options, heads = run.options, run.options.heads
    try:
        require_supported(heads, options.dtype, run.device)
    except CannotRun as reason:
        shape = f"{heads.q_heads},{heads.kv_heads},{heads.qk_dim}"
        raise UsageError(f"cannot run --heads {shape} in {options.dtype}: {reason}") from None
    token_bytes = heads.values_per_token * DTYPES[options.dtype].itemsize
    page_tokens = options.page_size or PAGE_TOKENS
    engine = Engine(
        options.memory // token_bytes, options.max_batch, options.block_tokens, page_tokens
    )
    replay = Replay(read_trace(options.trace, options.block_tokens), engine)
    summary = replay.summary
    if not summary.steps:
        raise UsageError(
            f"no request of {options.trace} fits in --memory {report.size(options.memory)}"
            if summary.too_large
            else f"no request of {options.trace} has output tokens to decode"
        )
    assumptions = (
        f"Assumed: {report.size(options.memory)} of KV for one layer ({engine.capacity_tokens:,} "
        f"tokens at {heads}), and at most {engine.max_batch} requests a step. The engine is never "
        "idle: it admits requests in order of arrival while their distinct KV and whole output "
        f"fit. Equal hash ids share their {engine.block_tokens} tokens; a partial last block is "
        "private. Only decode attention is timed, on random values."
    )
    totals = (
        f"Requests: {summary.requests:,}, of which {summary.too_large:,} can never fit and "
        f"{summary.without_output:,} have no output; those are left out.\n"
        f"Replay: {summary.steps:,} decode steps, with batches of {summary.mean_batch:.1f} on "
        f"average and {summary.max_batch} at most.\n"
        f"Sharing can save {summary.shared_fraction:.1%} of the KV bytes of the whole replay."
    )
    steps = replay.sample_steps(options.steps)
    batches = [Workload(f"step {s:,}", "trace", heads, replay.batch_at(s)) for s in steps]
    sections = [textwrap.fill(assumptions, 100), totals, *_measure_all(run, batches)]

    trace = {"memory_bytes": options.memory, "heads": asdict(heads), "engine": asdict(engine)}
    run.record["trace"] = trace | {"file": str(options.trace), "replay": asdict(summary)}
    if right := [r for r in run.results if r.is_right]:
        # Steps are sampled evenly, so their total time stands for that of the replay.
        shared, unshared = (
            sum(r.timings[name].seconds for r in right) for name in (OURS, UNSHARED)
        )
        run.record["trace"]["speedup"] = unshared / shared
        sections.append(
            f"Speed-up from sharing: {unshared / shared:.2f}x over the timed steps, "
            f"in which it saved {report.saved_fraction(right):.1%} of the KV bytes."
        )
    return sections


def _planning(run: Run) -> list[str]:
    method = run.method
    page_tokens = method.page_tokens or PAGE_TOKENS
    try:
        costs = planning_costs(run.device, method.dtype, page_tokens, method.batch_invariant)
    except TypeError as error:  # the device does not take this dtype
        raise UsageError(str(error)) from None
    run.record["costs"] = [asdict(cost) for cost in costs]
    rows = [[cost.batch, cost.call, report.duration(cost.seconds)] for cost in costs]
    return [report.table([["batch", "call", "time"], *rows])]


def _record_results(run: Run, skipped: dict[str, str], pending: list[Workload]) -> None:
    suites = report.by_suite(run.results)
    run.record.update(
        results=[asdict(result) | {"ratios": result.ratios()} for result in run.results],
        geometric_means={suite: report.geometric_means(suites[suite]) for suite in suites},
        worst_ratios={suite: report.worst_ratios(suites[suite]) for suite in suites},
        skipped=skipped,
        pending=[workload.name for workload in pending],
    )


def _save_so_far(run: Run) -> None:
    """A run that is killed then keeps what it has measured. A pipe gets only the final record."""
    path = run.options.json
    with suppress(OSError):  # the final write reports it
        if path and (path.is_file() or not path.exists()):
            path.write_text(_as_json(run.record), encoding="utf-8")


def _measure_all(run: Run, chosen: list[Workload]) -> list[str]:
    results = run.results
    skipped: dict[str, str] = {}
    with tqdm(chosen, unit="batch", leave=False) as progress:
        for done, workload in enumerate(progress, 1):
            progress.set_description(workload.name)
            try:
                results.append(measure(workload, run.device, run.method))
            except CannotRun as reason:
                skipped[workload.name] = str(reason)
            _record_results(run, skipped, chosen[done:])
            _save_so_far(run)
    parts = (report.times_table, report.ratios_table, report.footnotes)
    sections = [part(results) for part in parts if results]
    if skipped:
        sections.append("\n".join(f"Skipped {name}: {why}" for name, why in skipped.items()))
    return sections


def _check_outputs(options: Namespace) -> None:
    taken: set[Path] = {path.resolve() for path in (options.trace, options.workloads) if path}
    for path in filter(None, (options.json, options.plot)):
        require_writable(path)
        if path.resolve() in taken:
            raise UsageError(f"{path} is named twice, and would be overwritten")
        taken.add(path.resolve())
    if options.plot:
        if not find_spec("matplotlib"):
            raise UsageError(f"--plot needs matplotlib: {INSTALL_EXTRAS}")
        from trunkline.bench.plot import require_known_format

        require_known_format(options.plot)


def _open_device(options: Namespace) -> BenchDevice:
    try:
        if options.threads:
            tl.set_num_threads(options.threads)
        if options.isa:
            tl.set_isa(options.isa)
        if options.gpu_kernel:
            tl.set_gpu_kernel(options.gpu_kernel)
    except ValueError as error:
        raise UsageError(str(error)) from None

    if options.fallback:
        if not find_spec("torch"):
            raise UsageError(f"--fallback needs PyTorch: {INSTALL_EXTRAS}")
        from trunkline.bench.fallback import FallbackCpu

        return FallbackCpu(evicts=bool(options.sweep))
    implied = "cpu" if options.threads or options.isa else None
    if (name := choose_device(options.device or implied)) == "cpu":
        return Cpu(evicts=bool(options.sweep))
    from trunkline.bench.torch_gpu import TorchGpu

    return TorchGpu(int(name.partition(":")[2]))


def _match_torch_threads() -> str:
    """Returns PyTorch's version."""
    threads = tl.info().threads  # read first, because importing PyTorch may change OpenMP's count
    import torch

    torch.set_num_threads(threads)
    return str(torch.__version__)


def _as_json(record: dict[str, Any]) -> str:
    """JSON has no infinity, so the error of a NaN output becomes null."""
    finite = json.loads(json.dumps(record), parse_constant=lambda _: None)
    return json.dumps(finite, indent=2) + "\n"
