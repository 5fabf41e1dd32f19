"""What a GPU machine may lack, fetched beforehand on one that has a network.

Usage: python -m gpu_check.supplies
"""

import platform
import shutil
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

from gpu_check.machine import ROOT

FOLDER = ROOT / ".gpu-check"
SYSTEM_GOOGLETEST = Path("/usr/src/googletest")
PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")
PURE_PACKAGES = ("nanobind", "tqdm", "pytest", "exceptiongroup", "tomli")  # the last two for 3.10


def googletest_source() -> Path | None:
    return next(filter(Path.is_dir, (FOLDER / "googletest", SYSTEM_GOOGLETEST)), None)


def unpack_missing(site: Path) -> None:
    """Puts into `site` the fetched packages that this Python lacks."""
    own_tag = f"-cp{sys.version_info.major}{sys.version_info.minor}-"
    for wheel in sorted(FOLDER.glob("wheels/*.whl")):
        fits = wheel.name.endswith("-any.whl") or (
            own_tag in wheel.name and platform.machine() in wheel.name
        )
        if fits and not find_spec(wheel.name.partition("-")[0].lower()):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)


def _download(python: str, *arguments: str) -> None:
    platforms = [f"--platform=manylinux{n}_{platform.machine()}" for n in ("_2_28", "2014")]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"]
    target = ["--only-binary=:all:", f"--python-version={python}", *platforms]
    subprocess.run([*pip, *target, f"--dest={FOLDER / 'wheels'}", *arguments], check=True)


def fetch() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    shutil.copytree(SYSTEM_GOOGLETEST, FOLDER / "googletest")
    _download(PYTHONS[0], *PURE_PACKAGES)
    for python in PYTHONS:
        _download(python, "--no-deps", "ml_dtypes")  # NumPy is too large, and comes with PyTorch
    size = sum(path.stat().st_size for path in FOLDER.rglob("*"))
    print(f"{FOLDER} holds {size / 1e6:.0f} MB. Take it along with the repository.")


if __name__ == "__main__":
    try:
        fetch()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"Cannot fill {FOLDER}: {error}")
