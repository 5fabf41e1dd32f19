import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

import trunkline as tl
from trunkline import demo
from trunkline.bench import devices, race
from trunkline.cli import main

WITHOUT_PYTORCH = """
import sys
sys.modules["torch"] = None
from trunkline.bench import devices, race
from trunkline.cli import main
devices.ROTATION_BYTES, race.WARM_UP_SECONDS = 1_000_000, 0
sys.exit(main())
"""

BAD_USAGE = {
    "frobnicate": "invalid choice",
    "bench no-such-workload": "no workload is named 'no-such-workload'; try codec-seq",
    "bench --suite tpu": "no suite is named 'tpu'",
    "bench --dtype int8": "--dtype",
    "bench --threads 0": "--threads",
    "bench --threads 99999999999": "--threads",
    "bench --isa z80": "z80",
    "bench --device tpu": "cpu, cuda or cuda:N",
    "bench --device cuda:99": "cuda:99 is not a GPU",
    "bench --gpu-kernel sm70": "invalid choice",
    "bench --gpu-kernel sm80 --device cpu": "cannot be combined",
    "bench --page-size 0": "--page-size",
    "bench --page-size 70000": "at most 65,536 tokens",
    "bench --trace t.jsonl --page-size 48": "multiple of the page size 48, not 512",
    "bench --steps 3": "--steps needs --trace",
    "bench --requests 3": "--requests needs --model",
    "bench cpu-short --trace t.jsonl": "cannot be combined",
    "bench --planning --plot p.png": "--plot cannot be combined with --planning",
    "bench --trace t.jsonl --memory 2": "such as 500MB",
    "bench --trace t.jsonl --heads 32": "32,8,128",
    "bench --trace t.jsonl --heads 30,4,128": "30 heads, not a multiple of the 4",
    "bench --trace t.jsonl --heads 32,8,100": "head dim 100",
    "bench --trace t.jsonl --heads 2000000000,1,8": "cannot run --heads 2000000000,1,8",
    "bench --trace t.jsonl --heads 2000000000,2000000000,2000000000": "cannot run --heads",
    "bench --trace t.jsonl --block-tokens 10": "multiple of the page size",
    "bench --trace t.jsonl": "cannot read t.jsonl: No such file",
    "bench --workloads .": "cannot read .: Is a directory",
    "bench --json missing/out.json": "cannot write missing/out.json",
    "bench --json out.json --plot .": "cannot write .",
    "bench --plot chart.txt": "end its name in .png",
    "bench --trace t.jsonl --json t.jsonl": "would be overwritten",
}


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)


def test_info_tells_what_is_in_use():
    out, info = python("-m", "trunkline", "info").stdout, tl.info()
    assert f"{info.isa} (available: {', '.join(info.isas)})" in out
    assert "threads" in out
    assert ("not built" in out) != info.cuda_built


def test_info_names_the_kernel_of_each_gpu(monkeypatch, capsys):
    def gpu(name, capability, kernel):
        facts = {"compute_capability": capability, "sms": 40, "memory_bytes": 16 * 10**9}
        return SimpleNamespace(name=name, kernel=kernel, supported=bool(kernel), **facts)

    gpus = [gpu("New", 89, "sm80"), gpu("Old", 75, "")]
    info = SimpleNamespace(version="1", isa="", isas=[], threads=1, cuda_built=True, gpus=gpus)
    monkeypatch.setattr(tl, "info", lambda: info)
    assert main(["info"]) == 0
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "GPU 0            New, sm_89, 40 SMs, 16.0 GB, kernel sm80",
        "GPU 1            Old, sm_75, 40 SMs, 16.0 GB (this build has no kernels for it)",
    ]


def run_into(output, *arguments, unbuffered=""):
    command = [sys.executable, "-c", WITHOUT_PYTORCH, *map(str, arguments)]
    env = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    return subprocess.run(command, stdout=output, stderr=subprocess.PIPE, text=True, env=env)


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize(("command", "unbuffered"), [("info", ""), ("info", "1"), ("--help", "")])
def test_a_closed_pipe_ends_the_command_quietly(command, unbuffered, closed_pipe):
    done = run_into(closed_pipe, command, unbuffered=unbuffered)
    assert (done.returncode, done.stderr) == (141, "")


def test_a_closed_pipe_does_not_cost_a_run_its_files(closed_pipe, tmp_path):
    target = tmp_path / "out.json"
    arguments = ["bench", "cpu-short", "--rounds", 1, "--json", target]
    assert run_into(closed_pipe, *arguments, unbuffered="1").returncode == 141
    assert "cpu-short" in target.read_text()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_standard_output_gets_one_line():
    with open("/dev/full", "w") as full:
        done = run_into(full, "info")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "cannot write to standard output: No space left" in done.stderr


def test_no_command_prints_help(capsys):
    assert main([]) == 0
    assert "demo" in capsys.readouterr().out


def test_demo_needs_no_pytorch():
    out = python("-c", WITHOUT_PYTORCH, "demo").stdout
    assert "without sharing" in out
    assert "Both match fp64" in out


def test_demo_fails_on_a_wrong_output(monkeypatch, capsys):
    run = tl.Plan.run
    monkeypatch.setattr(tl.Plan, "run", lambda *args, **kwargs: run(*args, **kwargs, scale=0.1))
    monkeypatch.setattr(demo, "TREE", [[1, 256], [4, 16]])
    monkeypatch.setattr(devices, "ROTATION_BYTES", 1)
    monkeypatch.setattr(race, "WARM_UP_SECONDS", 0)
    assert main(["demo"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_bench_without_pytorch_says_how_to_get_the_peers():
    out = python("-c", WITHOUT_PYTORCH, "bench", "cpu-short", "--rounds", "1").stdout
    assert "floor" in out
    assert "torch per request" not in out
    assert "pip install 'trunkline[bench]'" in out


@pytest.mark.parametrize("command", BAD_USAGE)
def test_bad_usage_gets_one_line_and_leaves_no_file(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(command.split()) == 2
    out, err = capsys.readouterr()
    assert BAD_USAGE[command] in err
    assert (out, err.count("\n"), list(tmp_path.iterdir())) == ("", 1, [])
