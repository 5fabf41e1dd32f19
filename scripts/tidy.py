"""Usage: tidy.py BUILD_FOLDER...

Runs clang-tidy on the project's sources, as the given builds compile them. Kernels for the GPU are
checked as the CUDA model compiles them.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nanobind

ROOT = Path(__file__).resolve().parents[1]
SOURCE_FOLDERS = [ROOT / name for name in ("examples", "python", "src", "tests")]
# Clang does not know all of GCC's options, and the compiler's warnings are the build's to report.
QUIET = ["-w", "-Qunused-arguments"]
# pip has deleted the copy of nanobind that it built the bindings with.
HEADERS = ["-isystem", nanobind.include_dir()]


def find_jobs(builds: list[str]) -> list[list[str]]:
    """One command for each source, and for each instruction set of the CPU kernels."""
    jobs = {}
    for build in builds:
        for entry in json.loads(Path(build, "compile_commands.json").read_text()):
            source = Path(entry["file"])
            compiler, *options = shlex.split(entry["command"])
            if "nvcc" in compiler or not any(map(source.is_relative_to, SOURCE_FOLDERS)):
                continue
            options = options[: options.index("-o")]
            if cross := re.fullmatch(r"(\w+-linux-gnu)-g\+\+", Path(compiler).name):
                options.append(f"--target={cross[1]}")
            isa = re.search(r"trunkline_cpu_(\w+)\.dir", entry["command"])
            options += ["-xc++", *QUIET, *HEADERS]
            command = ["clang-tidy", "--quiet", str(source), "--", *options]
            jobs.setdefault((source, isa and isa[1]), command)
    return list(jobs.values())


def passes(command: list[str]) -> bool:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


if __name__ == "__main__":
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(passes, find_jobs(sys.argv[1:])))
    print(f"clang-tidy: {sum(results)} of {len(results)} sources are clean")
    sys.exit(not (results and all(results)))
