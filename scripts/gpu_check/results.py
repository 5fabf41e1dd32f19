"""The results file, the summary and the exit status."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from gpu_check.layout import Layout
from gpu_check.machine import Gpu
from gpu_check.runner import PASSED, SKIPPED, Outcome
from gpu_check.targets import MET, OTHER_GPU, Target, hold_to_targets

STEP_DID_NOT_PASS, CANNOT_RUN, TARGET_NOT_MET = 1, 2, 3
LOG_CHARACTERS = 30_000


def describe(outcome: Outcome) -> str:
    return f"{outcome.name:<18}{outcome.status:<10}{outcome.seconds:>5.0f} s  {outcome.reason}"


def _describe_target(target: Target) -> str:
    measured = "-" if target.measured is None else f"{target.measured:.2f}"
    verdict = f"{target.verdict} ({target.note})" if target.note else target.verdict
    return f"{target.name:<46}{measured:>8}  {target.bound:<8}{target.limit:>5}  {verdict}"


@dataclass
class Results:
    path: Path
    layout: Layout
    started: float = field(default_factory=time.monotonic)
    gpu: Gpu | None = None
    versions: dict[str, str | None] = field(default_factory=dict)
    planned: Sequence[str] = ()
    is_whole: bool = True
    ended: dict[str, Outcome] = field(default_factory=dict)
    stopped: str = ""
    """Why the check as a whole could not go on."""

    def save(self) -> tuple[int, str]:
        """Writes all that is known so far. Returns the exit status and the summary."""
        unreached = self.stopped or "the check was killed, or is still running"
        outcomes = [self.ended.get(n) or Outcome(n, SKIPPED, unreached) for n in self.planned]
        benchmarks = self._benchmarks()
        targets = hold_to_targets(benchmarks, self.gpu)
        status, verdict = self._verdict(outcomes, targets)
        summary = self._summary(outcomes, targets, verdict)
        record = {
            "verdict": verdict,
            "summary": summary,
            "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "seconds": round(time.monotonic() - self.started),
            "gpu": self.gpu and asdict(self.gpu),
            "versions": self.versions,
            "targets": [asdict(target) for target in targets],
            "steps": [asdict(o) | {"log": o.log[-LOG_CHARACTERS:].splitlines()} for o in outcomes],
            "benchmarks": benchmarks,
        }
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
        return status, "\n".join(summary)

    def _benchmarks(self) -> dict[str, Any]:
        benchmarks = {}
        for name in self.ended:
            with suppress(OSError, ValueError):  # it wrote none, or was stopped while writing
                benchmarks[name] = json.loads(self.layout.figures(name).read_bytes())
        return benchmarks

    def _verdict(self, outcomes: Sequence[Outcome], targets: Sequence[Target]) -> tuple[int, str]:
        if self.stopped:
            return CANNOT_RUN, f"NOT VERIFIED: {self.stopped}."
        if troubled := [outcome for outcome in outcomes if outcome.status != PASSED]:
            troubles = [f"{o.name} {o.status}" for o in troubled if o.status != SKIPPED]
            if skipped := len(troubled) - len(troubles):
                troubles.append(f"{skipped} of {len(outcomes)} steps skipped")
            return STEP_DID_NOT_PASS, f"NOT VERIFIED: {', '.join(troubles)}."
        if not self.is_whole:
            return 0, "The chosen steps passed. They are only a part of the check."
        if unmet := sum(target.verdict not in (MET, OTHER_GPU) for target in targets):
            return (
                TARGET_NOT_MET,
                f"Every step passed, but {unmet} of the speed targets were not met.",
            )
        if any(target.verdict == OTHER_GPU for target in targets):
            return 0, "Every step passed. No speed targets are set for this GPU."
        return 0, "Every step passed, and every speed target was met."

    def _summary(
        self, outcomes: Sequence[Outcome], targets: Sequence[Target], verdict: str
    ) -> list[str]:
        lines = []
        if self.gpu:
            cuda, commit = (self.versions.get(key) or "unknown" for key in ("cuda", "commit"))
            lines += [
                f"{self.gpu.name}, driver {self.gpu.driver}, CUDA {cuda}, commit {commit}",
                "",
            ]
        if outcomes:
            lines += [*(describe(outcome).rstrip() for outcome in outcomes), ""]
        if any(target.measured for target in targets):
            lines.append(f"{'speed target':<46}{'measured':>8}")
            lines += [*map(_describe_target, targets), ""]
        return [*lines, verdict]
