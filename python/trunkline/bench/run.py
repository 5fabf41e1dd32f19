"""A series of workloads: its results, and the record of them that `--json` writes."""

from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from trunkline.bench import report
from trunkline.bench.devices import BenchDevice
from trunkline.bench.files import UsageError, parse_json, read_text, write_json
from trunkline.bench.measure import Method, measure
from trunkline.bench.race import CannotRun
from trunkline.bench.result import Result
from trunkline.bench.workloads import Workload, require_known


@dataclass
class Run:
    options: Namespace
    device: BenchDevice
    method: Method
    results: list[Result] = field(default_factory=list)
    record: dict[str, Any] = field(default_factory=dict)

    def measure_all(self, chosen: list[Workload]) -> list[str]:
        """Returns the sections of the report."""
        skipped: dict[str, str] = {}
        with tqdm(chosen, unit="batch", leave=False) as progress:
            for done, workload in enumerate(progress, 1):
                progress.set_description(workload.name)
                try:
                    self.results.append(measure(workload, self.device, self.method))
                except CannotRun as reason:
                    skipped[workload.name] = str(reason)
                self._record(skipped, chosen[done:])
        notes = "\n".join(f"Skipped {name}: {why}" for name, why in skipped.items())
        return report.sections(self.results) + [notes] * bool(notes)

    def _record(self, skipped: dict[str, str], pending: list[Workload]) -> None:
        suites = report.by_suite(self.results)
        self.record.update(
            results=[result.as_record() for result in self.results],
            geometric_means={suite: report.geometric_means(suites[suite]) for suite in suites},
            worst_ratios={suite: report.worst_ratios(suites[suite]) for suite in suites},
            skipped=skipped,
            pending=[workload.name for workload in pending],
        )
        # A run that is killed then keeps what it has measured. A pipe gets only the final record.
        path = self.options.json
        with suppress(UsageError, OSError):  # the final write reports it
            if path and (path.is_file() or not path.exists()):
                write_json(path, self.record)


def read_saved(path: Path, names: list[str]) -> tuple[str, list[Result]]:
    """A record's title, and its results of these names in this order, or else all."""
    record = parse_json(read_text(path), path)
    try:
        results = [Result.from_record(each) for each in record["results"]]
        title = str(record["title"])
        report.sections(results)  # which reads every figure
    except (KeyError, TypeError, AttributeError, ValueError, ZeroDivisionError):
        title, results = "", []
    if not results:
        raise UsageError(f"{path} holds no workloads as this version's --json writes them")
    by_name = {result.name: result for result in results}
    require_known("workload", names, list(by_name))
    return title, [by_name[name] for name in names] or results
