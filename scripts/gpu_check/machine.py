"""What the machine has: its GPU, its tools, and the commit under test."""

import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROBE_SECONDS = 10


class NoGpu(Exception):
    """The message says why."""


@dataclass(frozen=True)
class Gpu:
    name: str
    compute_capability: str
    driver: str
    memory: str
    memory_in_use: str
    """By other programs, which would disturb the benchmarks."""

    @property
    def is_hopper(self) -> bool:
        return self.compute_capability == "9.0"


def _output(*command: str | Path) -> str:
    """Raises OSError with what the program said, unless it succeeds."""
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"no answer in {PROBE_SECONDS} s") from None
    if done.returncode:
        raise OSError(" ".join((done.stdout + done.stderr).split()))
    return done.stdout.strip()


def _found(pattern: str, *command: str | Path) -> str | None:
    try:
        match = re.search(pattern, _output(*command))
    except OSError:
        return None
    return match[0] if match else None


def first_gpu() -> Gpu:
    """The one that CUDA calls device 0 when CUDA_DEVICE_ORDER is PCI_BUS_ID."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    if first in ("", "-1"):
        raise NoGpu("CUDA_VISIBLE_DEVICES hides every GPU")
    if not shutil.which("nvidia-smi"):
        raise NoGpu("nvidia-smi is not on PATH, so there seems to be no NVIDIA driver")
    query = "--query-gpu=name,compute_cap,driver_version,memory.total,memory.used"
    index = "0" if first.startswith("MIG-") else first  # nvidia-smi cannot select a slice
    try:
        row = _output("nvidia-smi", f"--id={index}", query, "--format=csv,noheader")
    except OSError as error:
        raise NoGpu(f"nvidia-smi failed: {error}") from None
    if not (fields := re.fullmatch(r"(.+), (\d+\.\d), (.+), (.+), (.+)", row)):
        raise NoGpu(f"nvidia-smi did not describe a GPU: {row!r}")
    gpu = Gpu(*fields.groups())
    if float(gpu.compute_capability) < 8:
        raise NoGpu(f"the {gpu.name} has compute capability {fields[2]}, and 8.0 is the least")
    return gpu


def cuda_tool(name: str) -> str | None:
    """Prefers the toolkit that compiles, since tools of different versions may not agree."""
    nvcc = shutil.which(os.environ.get("CUDACXX", "nvcc"))
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    folders = [Path(nvcc).resolve().parent] if nvcc else []
    path = os.pathsep.join(map(str, [*folders, *os.get_exec_path(), Path(home, "bin")]))
    return shutil.which(name, path=path)


def has_header(header: str) -> bool:
    compiler = os.environ.get("CXX", "c++")
    return _found("", compiler, "-E", "-xc++", "-include", header, os.devnull) is not None


def versions() -> dict[str, str | None]:
    """None for what is absent."""

    def of_tool(tool: str | None, pattern: str = r"\d+\.\d+\.\d+") -> str | None:
        return tool and _found(pattern, tool, "--version")

    try:
        pytorch = metadata.version("torch")
    except metadata.PackageNotFoundError:
        pytorch = None
    describe = ("git", "-C", ROOT, "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*")
    return {
        "commit": _found(r"\S+", *describe),
        "cuda": of_tool(cuda_tool("nvcc")),
        "compute_sanitizer": of_tool(cuda_tool("compute-sanitizer")),
        "compiler": of_tool(os.environ.get("CXX", "c++"), r".+"),
        "cmake": of_tool("cmake"),
        "python": platform.python_version(),
        "pytorch": pytorch,
    }
