"""Usage: tidy.py BUILD_FOLDER...

Runs clang-tidy on the project's sources, as the given builds compile them. Kernels for the GPU are
checked as the CUDA model compiles them.

Most of its time would go into the same headers over and over, so the sources of one command are
checked as a single file. If that fails, for a fault or because two of them clash, its halves are
checked likewise. Only what is found in a source on its own counts.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import NamedTemporaryFile

import nanobind  # type: ignore[import-untyped]

ROOT = Path(__file__).resolve().parents[1]
SOURCE_FOLDERS = [ROOT / name for name in ("examples", "python", "src", "tests")]
# Clang does not know all of GCC's options, and the compiler's warnings are the build's to report.
QUIET = ["-w", "-Qunused-arguments"]
# pip has deleted the copy of nanobind that it built the bindings with.
HEADERS = ["-isystem", nanobind.include_dir()]
# Without these, more sources have the same command.
NO_EFFECT = re.compile(r"-O\d|-W.*|-ffp-contract=.*|-fopenmp-simd|-fPI[CE]|-DGTEST_HAS_PTHREAD=1")
COPY = re.compile(r"(_sanitized|/sanitized_\w+|/trunkline_\w+_races)\.dir/")
PRIVATE = re.compile(r"^namespace {$.*?^}  // namespace$", re.MULTILINE | re.DOTALL)
DECLARED = re.compile(
    r"^(?!template|namespace)\w[\w:<>,&* ]*?[ &*](?!_)(\w+)(?:[({[]| [={:])", re.MULTILINE
)

Options = tuple[str, ...]


def own_sources(file: Path) -> list[Path]:
    """The file, or those that it includes if CMake has made it of several."""
    sources = [file]
    if file.parent.name == "Unity":
        sources = [Path(name) for name in re.findall(r'#include "(.*)"', file.read_text("utf-8"))]
    return [source for source in sources if any(map(source.is_relative_to, SOURCE_FOLDERS))]


def find_jobs(builds: list[str]) -> list[tuple[list[Path], Options]]:
    """Each source is in one job, and the CPU kernels in one for each instruction set."""
    seen, jobs = set(), defaultdict(list)
    for build in builds:
        for entry in json.loads(Path(build, "compile_commands.json").read_text()):
            # Clang cannot read GCC's precompiled headers.
            command = re.sub(r" -include \S*cmake_pch\S*", "", entry["command"])
            compiler, *options = shlex.split(command)
            if "nvcc" in compiler or COPY.search(command):
                continue
            options = [o for o in options[: options.index("-o")] if not NO_EFFECT.fullmatch(o)]
            if cross := re.fullmatch(r"(\w+-linux-gnu)-g\+\+", Path(compiler).name):
                options.append(f"--target={cross[1]}")
            isa = re.search(r"trunkline_cpu_(\w+)\.dir", command)
            for source in own_sources(Path(entry["file"])):
                if (key := (source, isa and isa[1])) not in seen:
                    seen.add(key)
                    jobs[(*options, "-xc++", *QUIET, *HEADERS)].append(source)
    return [(sources, options) for options, sources in jobs.items()]


def private_names(text: str) -> set[tuple[str, str]]:
    """What the anonymous namespaces declare, going by the project's layout: (scope, name)."""
    scope = "".join(re.findall(r"^namespace (\S+) {$", text, re.MULTILINE)[:1])
    return {(scope, name) for part in PRIVATE.findall(text) for name in DECLARED.findall(part)}


def join(sources: list[Path]) -> str:
    """Not by #include, since some checks look only at the main file."""
    texts = [source.read_text(encoding="utf-8") for source in sources]
    declarations = Counter(name for text in texts for name in private_names(text))
    joined = []
    included: set[str] = set()
    for number, text in enumerate(texts):
        for scope, name in private_names(text):
            if declarations[scope, name] > 1:
                text = re.sub(rf"(?<![.:/\w])(?<!->){name}\b", f"{name}_{number}", text)
        own = set(re.findall(r"^#include .*\n", text, re.MULTILINE))
        for line in own & included:
            text = text.replace(line, "", 1)
        included |= own
        joined.append(text)
    return "".join(joined)


def complaints(source: Path, options: Options) -> str:
    tidy = ["clang-tidy", "--quiet", f"--config-file={ROOT}/.clang-tidy"]
    result = subprocess.run([*tidy, source, "--", *options], capture_output=True, text=True)
    return "" if result.returncode == 0 else f"{source}:\n{result.stdout}{result.stderr}"


def count_clean(sources: list[Path], options: Options) -> int:
    if len(sources) == 1:
        print(found := complaints(sources[0], options), end="", flush=True)
        return not found
    folders = sorted({f"-iquote{source.parent}" for source in sources})
    with NamedTemporaryFile("w", suffix=".cpp", encoding="utf-8") as joined:
        print(join(sources), file=joined, flush=True)
        if not (found := complaints(Path(joined.name), (*options, *folders))):
            return len(sources)
    half = len(sources) // 2
    clean = count_clean(sources[:half], options) + count_clean(sources[half:], options)
    if clean == len(sources):
        first = "".join(re.findall("error: (.*)", found)[:1])
        print(f"Slow: {sources[0].name} to {sources[-1].name} clash when joined: {first}")
    return clean


if __name__ == "__main__":
    jobs = sorted(find_jobs(sys.argv[1:]), key=lambda job: -len(job[0]))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        clean = sum(pool.map(lambda job: count_clean(*job), jobs))
    total = sum(len(sources) for sources, _ in jobs)
    print(f"clang-tidy: {clean} of {total} sources are clean")
    sys.exit(not 0 < clean == total)
