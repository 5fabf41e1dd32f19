"""`trunkline bench`: checks the options, opens the device, and runs the chosen mode."""

from argparse import Namespace
from dataclasses import asdict
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import trunkline as tl
from trunkline import _pretrained
from trunkline.bench import report, sweep, workloads
from trunkline.bench.devices import BenchDevice, Cpu, choose_device
from trunkline.bench.files import UsageError, require_writable, write_json
from trunkline.bench.forest import PAGE_TOKENS
from trunkline.bench.measure import Method
from trunkline.bench.options import settle
from trunkline.bench.planning import planning_costs
from trunkline.bench.race import INTERFACES
from trunkline.bench.result import Result
from trunkline.bench.run import Run, read_saved
from trunkline.bench.traffic import measure_trace
from trunkline.integrations._versions import transformers_problem

INSTALL_EXTRAS = "pip install 'trunkline[bench]'"


def bench(options: Namespace) -> int:
    settle(options)
    _check_outputs(options)
    if options.saved:
        return _show_saved(options)
    device = _open_device(options)
    return _bench_model(options, device) if options.model else _bench_layers(options, device)


def _bench_layers(options: Namespace, device: BenchDevice) -> int:
    has_torch = find_spec("torch") is not None
    with_peers = has_torch and not (options.no_peers or options.planning)
    method = Method(
        options.dtype,
        options.rounds,
        with_peers,
        options.batch_invariant,
        options.page_size,
        _interfaces(options.through),
    )
    pytorch = _match_torch_threads() if with_peers or method.interfaces else None
    conditions = (
        device.description,
        f"seed {options.seed}" if options.sweep else options.dtype,
        options.page_size and f"pages of {options.page_size}",
        options.batch_invariant and "batch-invariant",
        pytorch and f"PyTorch {pytorch}",
    )
    title = f"trunkline {tl.__version__} on {', '.join(filter(None, conditions))}"
    run = Run(options, device, method)
    run.record.update(
        title=title,
        version=tl.__version__,
        hardware=device.description,
        dtype=None if options.sweep else options.dtype,
        batch_invariant=options.batch_invariant,
        pytorch=pytorch,
    )
    mode = _planning if options.planning else measure_trace if options.trace else _workloads
    sections = mode(run)
    if not (has_torch or options.no_peers or options.planning):
        sections.append(f"To compare with PyTorch, or to measure a GPU: {INSTALL_EXTRAS}")
    try:  # one output that fails does not cost a finished run its others
        print(title, *sections, sep="\n\n")
    finally:
        try:
            write_json(options.json, run.record)
        finally:
            _plot(run.results, title, options.plot)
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
        write_json(options.json, record | versions | run.record())
    return 0 if run.is_right else 1


def _show_saved(options: Namespace) -> int:
    title, results = read_saved(options.saved, options.names)
    try:
        print(title, *report.sections(results), sep="\n\n")
    finally:
        _plot(results, title, options.plot)
    return 0 if all(result.is_right for result in results) else 1


def _plot(results: list[Result], caption: str, path: Path | None) -> None:
    if path and results:
        from trunkline.bench.plot import save_plot

        save_plot(results, caption, path)


def _interfaces(named: list[str] | None) -> list[str]:
    """Those of `--through`, which without names means all that are installed."""
    if named is None:
        return []
    if not find_spec("torch"):
        raise UsageError(f"--through needs PyTorch: {INSTALL_EXTRAS}")
    if "transformers" in named:
        _pretrained.require_transformers()
    return named or [n for n in INTERFACES if n != "transformers" or not transformers_problem()]


def _workloads(run: Run) -> list[str]:
    options = run.options
    if options.sweep:
        numbers = options.draw or sweep.numbers(options.sweep, options.kind)
        drawn = [sweep.draw(number, options.seed, run.device.name == "cpu") for number in numbers]
        return run.measure_all(drawn) + report.worst_tables(run.results)
    known = workloads.load(options.workloads or workloads.PACKAGED)
    if options.names or options.suite:
        return run.measure_all(workloads.select(known, options.names, options.suite))
    if options.workloads:
        return run.measure_all(known)
    if run.device.name == "cpu":  # whose other suites take minutes
        return run.measure_all(workloads.select(known, [], ["cpu"]))
    return run.measure_all([w for w in known if w.suite.startswith("gpu")])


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


def _check_outputs(options: Namespace) -> None:
    taken = {path.resolve() for path in (options.trace, options.workloads, options.saved) if path}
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
