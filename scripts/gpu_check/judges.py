"""Reads the tools' output. An exit status of 0 is not a pass unless something ran."""

import fnmatch
import re
from collections.abc import Sequence

from gpu_check.runner import FAILED, PASSED, SKIPPED, Verdict, by_exit_status

NAMES_SHOWN = 5


def _failed(names: list[str]) -> Verdict:
    more = ", ..." if len(names) > NAMES_SHOWN else ""
    return FAILED, f"{len(names)} failed: {', '.join(names[:NAMES_SHOWN])}{more}"


def _counted(passed: int, skipped: int) -> Verdict:
    if not passed:
        return SKIPPED, f"no test ran ({skipped} skipped)"
    return PASSED, f"{passed} passed" + (f", {skipped} skipped" if skipped else "")


def _tests(result: str, log: str) -> list[str]:
    return list(dict.fromkeys(re.findall(rf"^\[ +{result} +\] ([\w/]+\.[\w/]+)", log, re.M)))


def googletest(status: int, log: str) -> Verdict:
    if failed := _tests("FAILED", log):
        return _failed(failed)
    if status:
        return by_exit_status(status, log)
    return _counted(len(_tests("OK", log)), len(_tests("SKIPPED", log)))


def googletest_on_a_gpu(status: int, log: str) -> Verdict:
    """For a program that passes on the CPU alone if it finds no GPU."""
    if status == 0 and not fnmatch.filter(_tests("OK", log), "*/cuda*"):
        return SKIPPED, "no test ran on a GPU"
    return googletest(status, log)


def pytest(status: int, log: str) -> Verdict:
    def count(result: str) -> int:
        return sum(map(int, re.findall(rf"(\d+) {result}\b.* in [\d.]+s", log)))

    if failed := re.findall(r"^(?:FAILED|ERROR) (\S+)", log, re.M):
        return _failed(failed)
    return by_exit_status(status, log) if status else _counted(count("passed"), count("skipped"))


def sanitizer(status: int, log: str, cases: Sequence[str] = ()) -> Verdict:
    if refusal := re.search(r"^=+ .*(Device not supported|Failed to initialize.*)", log, re.M):
        return SKIPPED, f"compute-sanitizer cannot run here: {refusal[1]}"
    if "overflow of tracked cuda::barrier" in log:
        return FAILED, "compute-sanitizer lost track of the barriers; raise --num-cuda-barriers"
    summaries = re.findall(r"^=+ (?:ERROR|RACECHECK) SUMMARY: (.*)", log, re.M)
    if findings := [summary for summary in summaries if not summary.startswith("0 ")]:
        return FAILED, findings[0]
    if (verdict := googletest(status, log))[0] != PASSED:
        return verdict
    if absent := [case for case in cases if not fnmatch.filter(_tests("OK", log), case)]:
        return FAILED, f"no test that ran matches {', '.join(absent)}"
    return verdict if summaries else (FAILED, "compute-sanitizer gave no summary")


def benchmark(status: int, log: str) -> Verdict:
    if wrong := re.findall(r"^(\S+): (?:trunkline|share=False|deterministic) is WRONG", log, re.M):
        return FAILED, f"wrong output on {', '.join(dict.fromkeys(wrong))}"
    if status == 0 and (skipped := re.findall(r"^Skipped (\S+):", log, re.M)):
        return PASSED, f"without {', '.join(skipped)}"
    return by_exit_status(status, log)
