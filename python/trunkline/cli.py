"""The `trunkline` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import trunkline as tl
from trunkline import answer
from trunkline.bench.command import bench
from trunkline.bench.devices import cpu_model
from trunkline.bench.files import UsageError
from trunkline.bench.options import add_options
from trunkline.bench.report import size
from trunkline.demo import demo


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 if an output was wrong or nothing could run, or 2 for bad usage."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name must not cost a finished run its report
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            return _run(arguments)
        finally:
            _flush_output()
    except UsageError as error:
        print(f"trunkline: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 141  # as a shell reports SIGPIPE


def _run(arguments: Sequence[str] | None) -> int:
    parser = _Parser(prog="trunkline", description=tl.__doc__)
    parser.add_argument("--version", action="version", version=f"trunkline {tl.__version__}")
    commands = parser.add_subparsers(dest="command", title="commands")

    def add(name: str, does: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=does, description=f"{does[0].upper()}{does[1:]}.")

    add("info", "show the devices, instruction set and threads in use")
    add("demo", "run, check and time a batch with shared prefixes")
    add_options(add("bench", "compare with the hardware's floor and PyTorch"))
    answer.add_options(add("generate", "answer many questions on a document"))
    options = parser.parse_args(arguments)
    if options.command is None:
        parser.print_help()
        return 0
    machine = _machine()
    if options.command == "info":
        print(_describe(machine))
        return 0
    if options.command == "generate":
        return answer.answer(options)
    return demo() if options.command == "demo" else bench(options)


def _flush_output() -> None:
    """Drops what cannot be written, or Python would try again at exit and print the failure."""
    try:
        print(end="", flush=True)
    except OSError as error:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise
        raise UsageError(f"cannot write to standard output: {error.strerror}") from None


def _machine() -> tl.Info:
    try:
        return tl.info()
    except ValueError as error:  # TRUNKLINE_ISA or TRUNKLINE_GPU_KERNEL has a bad value
        raise UsageError(str(error)) from None


def _describe(info: tl.Info) -> str:
    facts = {
        "trunkline": info.version,
        "CPU": cpu_model(),
        "instruction set": f"{info.isa} (available: {', '.join(info.isas)})",
        "threads": str(info.threads),
        "CUDA": "built" if info.cuda_built else "not built",
    }
    for index, gpu in enumerate(info.gpus):
        facts[f"GPU {index}"] = (
            f"{gpu.name}, sm_{gpu.compute_capability}, {gpu.sms} SMs, {size(gpu.memory_bytes)}"
            + (f", kernel {gpu.kernel}" if gpu.supported else " (this build has no kernels for it)")
        )
    if info.cuda_built and not info.gpus:
        facts["GPU"] = "none found"
    return "\n".join(f"{name:<17}{value}" for name, value in facts.items())
