"""Runs stages of steps against the clock, and says how each step ended."""

import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

PASSED, FAILED, TIMED_OUT, SKIPPED = "passed", "failed", "timed out", "skipped"
GRACE_SECONDS = 1.0
POLL_SECONDS = 0.02

Verdict = tuple[str, str]
"""A status and the reason for it."""


def by_exit_status(status: int, log: str) -> Verdict:
    if status == 0:
        return PASSED, ""
    ending = f"killed by signal {-status}" if status < 0 else f"exit status {status}"
    errors = re.findall(r"^.*error ?:.*", log, re.I | re.M)
    return FAILED, f"{ending}: {errors[0].strip('= ')[:200]}" if errors else ending


@dataclass(frozen=True)
class Step:
    name: str
    commands: Sequence[Sequence[str | Path]]
    """They run side by side."""
    judge: Callable[[int, str], Verdict] = by_exit_status
    """Gets the worst exit status and all the output."""
    obstacle: Callable[[], str] = str
    """Why the step cannot run, if it cannot. Asked when its turn comes."""


@dataclass(frozen=True)
class Stage:
    """Steps that run side by side."""

    seconds: float
    steps: Sequence[Step]
    at_least: float = 0
    """For a stage without which the later ones are useless: what it may take at their expense."""


@dataclass(frozen=True)
class Outcome:
    name: str
    status: str
    reason: str
    seconds: float = 0
    commands: list[str] = field(default_factory=list)
    log: str = ""


def allowance(stages: Sequence[Stage], seconds_left: float) -> float:
    """The first stage's time. Time to spare goes to it, and a shortfall is spread over all."""
    own, later = stages[0].seconds, sum(stage.seconds for stage in stages[1:])
    share = seconds_left * own / (own + later)
    return min(max(share, seconds_left - later, stages[0].at_least), seconds_left)


def run_stages(
    stages: Sequence[Stage], deadline: float, logs: Path
) -> Generator[Outcome, None, None]:
    """Yields each step's outcome as it ends. `deadline` is by `time.monotonic`."""
    for index, stage in enumerate(stages):
        seconds = allowance(stages[index:], deadline - time.monotonic())
        yield from _run_stage(stage, seconds, logs)


def _run_stage(stage: Stage, seconds: float, logs: Path) -> Iterator[Outcome]:
    end = time.monotonic() + seconds
    jobs: list[_Job] = []
    try:
        for step in stage.steps:
            if reason := step.obstacle() or ("no time was left" if seconds <= 0 else ""):
                yield Outcome(step.name, SKIPPED, reason)
                continue
            jobs.append(job := _Job(step, logs))
            try:
                job.start()
            except OSError as error:
                _stop([jobs.pop()])
                yield job.outcome((FAILED, f"cannot run {error.filename}: {error.strerror}"))
        while jobs and time.monotonic() < end:
            time.sleep(POLL_SECONDS)
            for job in [job for job in jobs if job.has_ended()]:
                _stop([job])  # whatever it left behind would disturb the benchmarks
                jobs.remove(job)
                yield job.outcome()
    finally:
        _stop(jobs)
    for job in jobs:
        yield job.outcome((TIMED_OUT, f"stopped after {seconds:.0f} s"))


class _Job:
    def __init__(self, step: Step, logs: Path) -> None:
        self.step, self.started = step, time.monotonic()
        self.commands = [[str(word) for word in command] for command in step.commands]
        self.logs = [logs / f"{step.name}.{index}.log" for index in range(len(self.commands))]
        self.processes: list[subprocess.Popen[bytes]] = []

    def start(self) -> None:
        for command, path in zip(self.commands, self.logs, strict=True):
            with path.open("wb") as log:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            self.processes.append(process)

    def has_ended(self) -> bool:
        return all(process.poll() is not None for process in self.processes)

    def outcome(self, verdict: Verdict | None = None) -> Outcome:
        # Output that shows trouble goes last, where it survives being cut short.
        ran = sorted(zip(self.processes, self.logs, strict=False), key=lambda x: x[0].poll() != 0)
        log = "".join(path.read_text("utf-8", "replace") for _, path in ran)
        status, reason = verdict or self.step.judge(ran[-1][0].returncode, log)
        seconds = round(time.monotonic() - self.started, 1)
        commands = [shlex.join(command) for command in self.commands]
        return Outcome(self.step.name, status, reason, seconds, commands, log)


def _stop(jobs: Sequence[_Job]) -> None:
    """Ends all that the jobs started. A process that is stuck in the driver is left behind."""
    processes = [process for job in jobs for process in job.processes]
    sessions = {process.pid for process in processes}
    for number in (signal.SIGTERM, signal.SIGKILL):
        end = time.monotonic() + GRACE_SECONDS
        for pid in _members(sessions):
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        while _members(sessions) and time.monotonic() < end:
            time.sleep(POLL_SECONDS)


def _members(sessions: set[int]) -> list[int]:
    """The live processes of these sessions. Adds to them those that a member's child has opened.

    Process groups would not do: Ninja gives each compiler one of its own.
    """
    parent_of, session_of = {}, {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended since
            state, parent, _, session = (path / "stat").read_bytes().rpartition(b")")[2].split()[:4]
            if state != b"Z":
                parent_of[int(path.name)], session_of[int(path.name)] = int(parent), int(session)
    while True:
        members = {pid for pid, session in session_of.items() if session in sessions}
        opened = {session_of[pid] for pid, parent in parent_of.items() if parent in members}
        if opened <= sessions:
            return sorted(members)
        sessions |= opened
