"""Builds offline, tests, sanitizes and benchmarks on a GPU, and writes one results file."""

import argparse
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from gpu_check import machine
from gpu_check.build import Build
from gpu_check.checks import Checks
from gpu_check.layout import Layout
from gpu_check.results import CANNOT_RUN, Results, describe
from gpu_check.runner import Stage, run_stages

WIND_UP_SECONDS = 8  # for starting Python, stopping the last step and writing the results


class UnknownStep(Exception):
    """The message lists the steps that there are."""


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu_check", description=__doc__)
    add = parser.add_argument
    add("--folder", type=Path, default=machine.ROOT / "build/gpu-check", help="for the build")
    add("--results", type=Path, metavar="FILE", help="default: results.json in the folder")
    add("--seconds", type=int, default=480, help="the limit for everything (default: 480)")
    add("--only", nargs="+", metavar="STEP", help="the steps to run after the build, as globs")
    add("--build-only", action="store_true", help="needs no GPU")
    return parser.parse_args(arguments)


def _names(stages: Sequence[Stage]) -> list[str]:
    return [step.name for stage in stages for step in stage.steps]


def _narrow(stages: Sequence[Stage], patterns: Sequence[str]) -> list[Stage]:
    for pattern in patterns:
        if not any(fnmatch(name, pattern) for name in _names(stages)):
            raise UnknownStep(f"no step matches {pattern!r}; try {', '.join(_names(stages))}")
    narrowed = [
        replace(stage, steps=[s for s in stage.steps if any(fnmatch(s.name, p) for p in patterns)])
        for stage in stages
    ]
    return [stage for stage in narrowed if stage.steps]


def _check(options: argparse.Namespace, results: Results) -> None:
    results.gpu = None if options.build_only else machine.first_gpu()
    results.versions = machine.versions()
    results.layout.set_up()
    build = Build(results.layout)
    checks = []
    if results.gpu:
        checks = Checks(build, results.gpu, results.versions["compute_sanitizer"]).stages()
    stages = [*build.stages(), *(_narrow(checks, options.only) if options.only else checks)]
    results.planned, results.is_whole = _names(stages), not (options.only or options.build_only)
    results.save()
    deadline = results.started + options.seconds - WIND_UP_SECONDS
    with closing(run_stages(stages, deadline, results.layout.logs)) as outcomes:
        for outcome in outcomes:
            results.ended[outcome.name] = outcome
            results.save()
            print(describe(outcome), file=sys.stderr, flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    folder = options.folder.resolve()
    results = Results(options.results or folder / "results.json", Layout(folder))
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        _check(options, results)
    except machine.NoGpu as reason:
        results.stopped = f"no usable GPU: {reason}"
    except KeyboardInterrupt:
        results.stopped = "interrupted"
    except (OSError, UnknownStep) as error:
        results.stopped = str(error)
    except Exception as error:  # a fault of this script must not cost the results so far
        traceback.print_exc()
        results.stopped = f"the check itself failed: {error!r}"
    try:
        status, summary = results.save()
    except OSError as error:
        print(f"Cannot write {results.path}: {error.strerror}", file=sys.stderr)
        return CANNOT_RUN
    print(f"\n{summary}\nResults: {results.path}")
    return status


if __name__ == "__main__":
    sys.exit(main())
