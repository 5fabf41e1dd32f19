"""`make gpu-check`, with stand-ins for the programs that it runs."""

import json
import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from gpu_check import judges, machine, supplies, targets
from gpu_check.layout import Layout
from gpu_check.results import Results
from gpu_check.runner import Outcome, Stage, Step, allowance, run_stages
from trunkline.bench import planning, race, workloads

H100 = machine.Gpu("NVIDIA H100", "9.0", "580.1", "81559 MiB", "0 MiB")


def shell(name, *scripts, **options):
    return Step(name, [["sh", "-c", script] for script in scripts], **options)


def run(stages, seconds, logs):
    return {o.name: o for o in run_stages(stages, time.monotonic() + seconds, logs)}


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and ") Z " not in stat.read_text()


@pytest.mark.parametrize(
    ("left", "at_least", "expected"),
    [(100, 0, 20), (130, 0, 50), (50, 0, 10), (100, 60, 60), (40, 60, 40)],
)
def test_spare_time_goes_to_the_next_stage_and_a_shortfall_to_all(left, at_least, expected):
    assert allowance([Stage(20, [], at_least), Stage(30, []), Stage(50, [])], left) == expected


def test_no_trouble_keeps_the_later_steps_from_running(tmp_path):
    troubles = [
        shell("fails", "echo bad; exit 3", "echo good"),
        shell("crashes", "kill -SEGV $$"),
        Step("absent", [[tmp_path / "nothing"]]),
        shell("blocked", "true", obstacle=lambda: "no tool"),
    ]
    stages = [Stage(60, troubles), Stage(60, [shell("last", "true")])]
    ended = run(stages, 120, tmp_path)
    assert {name: (o.status, o.reason) for name, o in ended.items()} == {
        "fails": ("failed", "exit status 3"),
        "crashes": ("failed", "killed by signal 11"),
        "absent": ("failed", f"cannot run {tmp_path}/nothing: No such file or directory"),
        "blocked": ("skipped", "no tool"),
        "last": ("passed", ""),
    }
    assert ended["fails"].log == "good\nbad\n"


def test_a_hung_step_is_stopped_with_all_that_it_started(tmp_path):
    scatter = "trap '' TERM; setsid sleep 600 & echo $!; set -m; sleep 600 & echo $!; wait"
    hung = Step("hangs", [["bash", "-c", scatter]])
    ended = run([Stage(1, [hung]), Stage(60, [shell("last", "true")])], 61, tmp_path)
    assert [o.status for o in ended.values()] == ["timed out", "passed"]
    assert [is_running(int(pid)) for pid in ended["hangs"].log.split()[:2]] == [False, False]


def test_nothing_starts_after_the_deadline(tmp_path):
    (outcome,) = run([Stage(5, [shell("late", "true")], at_least=9)], -1, tmp_path).values()
    assert (outcome.status, outcome.reason) == ("skipped", "no time was left")


OK = "[       OK ] Merge.Sums/cuda0 (1 ms)\n"
CLEAN = "========= ERROR SUMMARY: 0 errors\n"
RACES = "========= RACECHECK SUMMARY: 2 hazards displayed (0 errors, 2 warnings)\n"
OUTPUTS = [
    ("googletest", 0, OK + "[  SKIPPED ] A.B (0 ms)\n[  SKIPPED ] A.B\n", "passed: 1 passed, 1 s"),
    ("googletest", 0, "[  SKIPPED ] A.B/0 (0 ms)\n", "skipped: no test ran"),
    ("googletest", 1, OK + "[  FAILED  ] A.B/x, where\n" * 2, "failed: 1 failed: A.B/x"),
    ("googletest", -6, OK, "failed: killed by signal 6"),
    ("googletest_on_a_gpu", 0, OK, "passed"),
    ("googletest_on_a_gpu", 0, "[       OK ] A.B/big (1 ms)\n", "skipped: no test ran on a GPU"),
    ("pytest", 0, "== 12 passed, 3 skipped in 1.5s ==", "passed: 12 passed, 3 skipped"),
    ("pytest", 0, "== 3 skipped in 1.5s ==", "skipped: no test ran"),
    ("pytest", 1, "FAILED t.py::a - no\n== 1 failed in 1.5s ==", "failed: 1 failed: t.py::a"),
    ("pytest", 4, "a\nImportError: b\nc", "failed: exit status 4: ImportError: b"),
    ("sanitizer", 0, OK + CLEAN, "passed"),
    ("sanitizer", 0, CLEAN, "skipped: no test ran"),
    ("sanitizer", 0, OK, "failed: compute-sanitizer gave no summary"),
    ("sanitizer", 0, OK + RACES, "failed: 2 hazards"),
    ("sanitizer", 9, OK + "========= ERROR SUMMARY: 10 errors\n", "failed: 10 errors"),
    ("sanitizer", 9, "========= Error: Device not supported.\n", "skipped: compute-sanitizer"),
    ("benchmark", 1, "beams: trunkline is WRONG, with", "failed: wrong output on beams"),
    ("benchmark", 0, "Skipped beams: too large", "passed: without beams"),
]


@pytest.mark.parametrize(("judge", "status", "log", "expected"), OUTPUTS)
def test_only_something_that_ran_can_pass(judge, status, log, expected):
    assert ": ".join(getattr(judges, judge)(status, log)).startswith(expected)


def test_a_renamed_case_does_not_drop_out_of_the_sanitizers_unnoticed():
    verdict = judges.sanitizer(0, OK + CLEAN, ["Merge.*", "*/gone"])
    assert verdict == ("failed", "no test that ran matches */gone")


def figures(*shared, gain=2.0, pending=()):
    def result(name, suite, size, to_floor):
        ratios = {"to_floor": to_floor, "over_best_peer": gain}
        return {"name": name, "suite": suite, "distinct_kv_bytes": size, "ratios": ratios}

    results = [result(f"s{i}", "gpu-shared", 1e9, ratio) for i, ratio in enumerate(shared)]
    results += [result("large", "gpu-unshared", 2e8, 1.05), result("small", "gpu-unshared", 1e7, 2)]
    costs = [
        {"batch": batch, "call": call, "seconds": seconds}
        for batch in planning.BATCHES
        for call, seconds in {planning.REPLAYED_UPDATE: 25e-6, "plan.update": 1}.items()
    ]
    record = {"results": results, "pending": pending, "costs": costs}
    benchmarks = {f"bench-{label}": record for label in ("floor", "peers", "sm80", "planning")}
    return benchmarks | {"bench-mla": mla_figures()} | feature_figures() | backward_figures()


def feature_figures(fp8_seconds=0.5, ratios=("over_best_peer",)):
    def result(workload):
        seconds = fp8_seconds if workload.features.fp8 else 1.05 if workload.features.window else 1
        return {
            "name": workload.name,
            "suite": workload.suite,
            "distinct_kv_bytes": 1e8,
            "timings": {"trunkline": {"seconds": seconds}},
            "ratios": dict.fromkeys(ratios, 1.25),
        }

    known = workloads.load(workloads.PACKAGED)
    return {
        f"bench-{label}": {"results": [*map(result, workloads.select(known, [], [f"gpu-{label}"]))]}
        for label in ("prefill", "features")
    }


def backward_figures(gain=0.95, peer="cuDNN, KV repeated"):
    common = {"timings": {race.PER_REQUEST: {"kernel": peer}}, "ratios": {"over_best_peer": gain}}
    suite = workloads.select(workloads.load(workloads.PACKAGED), [], ["gpu-backward"])
    return {"bench-backward": {"results": [common | {"name": each.name} for each in suite]}}


def mla_figures(seconds=2e-4, to_floor=1.3):
    common = {"suite": "gpu-mla", "distinct_kv_bytes": 5e8, "least_bytes": 5.7e8, "flops": 1.3e11}
    common["limits"] = {"bytes_per_second": 3e12}
    common["timings"] = {"trunkline": {"seconds": seconds}}
    common["ratios"] = {"to_floor": to_floor} if to_floor else {}
    suite = workloads.select(workloads.load(workloads.PACKAGED), [], ["gpu-mla"])
    return {"results": [common | {"name": workload.name} for workload in suite]}


def test_targets_are_held_to_the_right_figures():
    held = targets.hold_to_targets(figures(1, 1.69, gain=0.8), H100)
    measured = [1.3, 1.69, 1.25, 1.05, 1.25, 25, 25, (1.69 * 1.05 * 2) ** 0.25, 95, 650, 1.3]
    measured += [0.95, 0.8, 2, 2, 1.05]
    assert [target.measured for target in held] == pytest.approx(measured)
    assert [t.verdict == "met" for t in held] == [0, 0, 0, 1, 0, *[1] * 11]
    assert held[1].note == "worst: s1"


@pytest.mark.parametrize(("to_floor", "verdict"), [(1.5, "missed"), (None, "not measured")])
def test_slow_or_wrong_latent_attention_meets_no_target(to_floor, verdict):
    held = targets.hold_to_targets({"bench-mla": mla_figures(2.3e-4, to_floor)}, H100)
    assert [target.verdict for target in held if "mla" in target.name] == [verdict] * 3


def test_a_slow_fp8_cache_misses_its_target_and_a_wrong_output_meets_none():
    slow, wrong = (
        [target.verdict for target in targets.hold_to_targets(benchmarks, H100)[-4:]]
        for benchmarks in (feature_figures(0.65), feature_figures(ratios=()))
    )
    assert (slow, wrong) == (["met", "met", "missed", "met"], ["not measured"] * 4)


def test_the_backward_pass_is_held_to_cudnn_alone():
    verdicts = [
        target.verdict
        for benchmarks in (backward_figures(0.85), backward_figures(1.5, "flash"))
        for target in targets.hold_to_targets(benchmarks, H100)
        if "backward" in target.name
    ]
    assert verdicts == ["missed", "not measured"]


def test_part_of_a_suite_can_miss_a_target_but_not_meet_it():
    mean, worst, peer, *_ = targets.hold_to_targets(figures(2, pending=["s1"]), H100)
    assert [t.verdict for t in (mean, worst, peer)] == ["not measured", "missed", "not measured"]


@pytest.mark.parametrize(
    ("last_step", "ratio", "gpu", "status", "verdict"),
    [
        ("passed", 1, "H100", 0, "every speed target was met"),
        ("passed", 2, "H200", 3, "3 of the speed targets were not met"),
        ("passed", 2, "A100", 0, "No speed targets are set"),
        ("skipped", 1, "H100", 1, "NOT VERIFIED: 1 of 9 steps skipped"),
        ("timed out", 1, "H100", 1, "NOT VERIFIED: last timed out"),
        (None, 1, "H100", 1, "NOT VERIFIED: 1 of 9 steps skipped"),
    ],
)
def test_the_verdict_and_the_exit_status(last_step, ratio, gpu, status, verdict, tmp_path):
    layout, benchmarks = Layout(tmp_path), figures(ratio)
    layout.logs.mkdir()
    results = Results(tmp_path / "out.json", layout, planned=[*benchmarks, "last"])
    results.gpu = machine.Gpu(gpu, "9.0", "580.1", "", "")
    for name, record in benchmarks.items():
        layout.figures(name).write_text(json.dumps(record))
        results.ended[name] = Outcome(name, "passed", "")
    if last_step:
        results.ended["last"] = Outcome("last", last_step, "")
    assert results.save()[0] == status
    assert verdict in json.loads(results.path.read_text())["verdict"]


def test_only_missing_packages_that_fit_are_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(supplies, "FOLDER", tmp_path)
    (tmp_path / "wheels").mkdir()
    for name in ("absent-1-py3-none-any", "pytest-1-py3-none-any", "old-1-cp27-cp27-linux_x86_64"):
        with zipfile.ZipFile(tmp_path / f"wheels/{name}.whl", "w") as wheel:
            wheel.writestr(name.partition("-")[0], "")
    supplies.unpack_missing(tmp_path / "site")
    assert os.listdir(tmp_path / "site") == ["absent"]


@pytest.fixture
def check(tmp_path):
    """Runs the whole check on a machine whose programs are the given shell scripts."""

    def run_on(programs):
        (folder := tmp_path / "bin").mkdir()
        for name, script in programs.items():
            (folder / name).write_text(f"#!/bin/sh\n{script}\n")
            (folder / name).chmod(0o755)
        env = {"PATH": f"{folder}:{os.defpath}", "PYTHONPATH": str(machine.ROOT / "scripts")}
        command = [sys.executable, "-m", "gpu_check", "--folder", tmp_path]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        record = json.loads((tmp_path / "results.json").read_text())
        assert record["verdict"] in done.stdout
        return done.returncode, record

    return run_on


MACHINE = {
    "nvidia-smi": "echo 'NVIDIA H100, 9.0, 580.1, 81559 MiB, 0 MiB'",
    "nvcc": "echo V13.0.88",
    "c++": "true",
}


@pytest.mark.parametrize(
    ("script", "reason"),
    [("echo No devices; exit 6", "No devices"), ("echo 'T4, 7.5, 1, 2, 3'", "8.0 is the least")],
)
def test_no_gpu_is_said_at_once(script, reason, check):
    status, record = check({"nvidia-smi": script})
    assert (status, record["steps"]) == (2, [])
    assert reason in record["verdict"]


def test_a_failed_build_does_not_fall_back_on_old_programs(check, tmp_path):
    stale = Layout(tmp_path).native_tests
    stale.parent.mkdir(parents=True)
    stale.touch()
    status, record = check(MACHINE | {"cmake": 'echo oops; test "$1" != --build'})
    configure, build, *others = record["steps"]
    assert (status, record["gpu"]["driver"], record["versions"]["cuda"]) == (1, "580.1", "13.0.88")
    assert (configure["status"], build["status"], build["log"]) == ("passed", "failed", ["oops"])
    assert {step["status"] for step in others} == {"skipped"}
    assert others[1]["reason"] == "native_tests was not built"


def test_an_interrupted_check_stops_its_step_and_writes_its_results(check, tmp_path):
    interrupt = f"echo $$ > {tmp_path}/pid; sleep 0.5; kill $PPID; exec sleep 600"
    status, record = check(MACHINE | {"cmake": f'test "$1" != --build || {{ {interrupt}; }}'})
    assert (status, is_running(int((tmp_path / "pid").read_text()))) == (2, False)
    assert [step["reason"] for step in record["steps"][:2]] == ["", "interrupted"]
