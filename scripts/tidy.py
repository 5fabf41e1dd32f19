"""Usage: tidy.py BUILD_FOLDER...

Runs clang-tidy on the project's sources, as the given builds compile them. Kernels for the GPU are
checked as the CUDA model compiles them.

Most of its time would go into the same headers over and over, so the sources of one folder and one
command are checked as a single file. If that fails, for a fault or because two names clash, its
halves are checked likewise. Only what is found in a source on its own counts.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import NamedTemporaryFile

import nanobind

ROOT = Path(__file__).resolve().parents[1]
SOURCE_FOLDERS = [ROOT / name for name in ("examples", "python", "src", "tests")]
# Clang does not know all of GCC's options, and the compiler's warnings are the build's to report.
QUIET = ["-w", "-Qunused-arguments"]
# pip has deleted the copy of nanobind that it built the bindings with.
HEADERS = ["-isystem", nanobind.include_dir()]
PRIVATE = "\nnamespace {\n"

Options = tuple[str, ...]


def find_jobs(builds: list[str]) -> list[tuple[list[Path], Options]]:
    """Each source is in one job, and the CPU kernels in one for each instruction set."""
    seen, jobs = set(), defaultdict(list)
    for build in builds:
        for entry in json.loads(Path(build, "compile_commands.json").read_text()):
            source = Path(entry["file"])
            # Clang cannot read GCC's precompiled headers.
            command = re.sub(r" -include \S*cmake_pch\S*", "", entry["command"])
            compiler, *options = shlex.split(command)
            is_ours = any(map(source.is_relative_to, SOURCE_FOLDERS))
            is_copy = re.search(r"(_sanitized|/sanitized_\w+)\.dir/", command)
            isa = re.search(r"trunkline_cpu_(\w+)\.dir", command)
            if "nvcc" in compiler or not is_ours or is_copy or (source, isa and isa[1]) in seen:
                continue
            seen.add((source, isa and isa[1]))
            options = options[: options.index("-o")]
            if cross := re.fullmatch(r"(\w+-linux-gnu)-g\+\+", Path(compiler).name):
                options.append(f"--target={cross[1]}")
            options += ["-xc++", *QUIET, *HEADERS, f"-iquote{source.parent}"]
            jobs[tuple(options), exports_nothing(source)].append(source)
    return [(sources, options) for (options, _), sources in jobs.items()]


def join(sources: list[Path]) -> str:
    """Not by #include, since some checks look only at the main file."""
    texts, included = [], set()
    for source in sources:
        text = source.read_text(encoding="utf-8")
        own = set(re.findall(r"^#include .*\n", text, re.MULTILINE))
        for line in own & included:
            text = text.replace(line, "", 1)
        included |= own
        if exports_nothing(source):  # so its names can be kept apart from the others'
            text = text.replace(PRIVATE, f"\nnamespace in_{source.stem} {{\n")
        texts.append(text)
    return "".join(texts)


def exports_nothing(source: Path) -> bool:
    """Whether only closing braces follow its anonymous namespace, as in most files of tests."""
    text = source.read_text(encoding="utf-8")
    rest = text.partition("\n}  // namespace\n")[2]
    return PRIVATE in text and bool(re.fullmatch(r"(\s*}  // namespace .*)+\s*", rest))


def complaints(source: Path, options: Options) -> str:
    command = ["clang-tidy", "--quiet", f"--config-file={ROOT}/.clang-tidy", source, "--", *options]
    result = subprocess.run(command, capture_output=True, text=True)
    return "" if result.returncode == 0 else f"{source}:\n{result.stdout}{result.stderr}"


def count_clean(sources: list[Path], options: Options) -> int:
    if len(sources) == 1:
        print(found := complaints(sources[0], options), end="", flush=True)
        return not found
    with NamedTemporaryFile("w", suffix=".cpp", encoding="utf-8") as joined:
        print(join(sources), file=joined, flush=True)
        if not complaints(Path(joined.name), options):
            return len(sources)
    half = len(sources) // 2
    return count_clean(sources[:half], options) + count_clean(sources[half:], options)


if __name__ == "__main__":
    jobs = sorted(find_jobs(sys.argv[1:]), key=lambda job: -len(job[0]))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        clean = sum(pool.map(lambda job: count_clean(*job), jobs))
    total = sum(len(sources) for sources, _ in jobs)
    print(f"clang-tidy: {clean} of {total} sources are clean")
    sys.exit(not 0 < clean == total)
