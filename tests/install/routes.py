"""Usage: routes.py ROUTE...

Installs the last commit by each route (wheel, sdist or git) into a fresh environment outside the
checkout. There it runs the demo, first without PyTorch and then with it.
"""

import os
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TORCH = ROOT / "build" / f"torch-{sys.implementation.cache_tag}"  # gigabytes, so it is kept
WHEEL_LIMIT_BYTES = 40_000_000
# The same build folder in each copy of the sources lets ccache share their objects.
SETTINGS = [
    "--config-settings=build-dir=build/python",
    "--config-settings=cmake.define.TRUNKLINE_WERROR=ON",
]

WITHOUT_TORCH = """
import importlib.util, time
assert not importlib.util.find_spec("torch")
start = time.perf_counter()
import trunkline
print(f"import trunkline: {time.perf_counter() - start:.3f} s")
"""
WITH_TORCH = """
import pathlib, torch, trunkline
q, k, v = torch.randn(3, 1, 99, 4, 64, generator=torch.manual_seed(0))
theirs = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)))
torch.testing.assert_close(trunkline.attention(q, k, v, causal=False), theirs.transpose(1, 2))
mapped = pathlib.Path("/proc/self/maps").read_text().split()
runtimes = {name for name in mapped if "/libgomp" in name or "/libomp" in name}
print("OpenMP runtimes beside PyTorch:", *runtimes)
"""


def run(*command):
    subprocess.run(command, check=True)


def new_environment(name):
    venv.create(name, with_pip=True, symlinks=True)
    return Path(name).resolve() / "bin"


def build_sdist():
    python = new_environment("tools") / "python"
    run(python, "-m", "pip", "install", "--quiet", "build")
    run("git", "clone", "--quiet", ROOT, "clone")
    run(python, "-m", "build", "--sdist", "--outdir=.", "clone")
    return next(Path.cwd().glob("*.tar.gz"))


def build_wheel(python, sdist):
    run(python, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", *SETTINGS, sdist)
    wheel = next(Path.cwd().glob("*.whl"))
    names = zipfile.ZipFile(wheel).namelist()
    libraries = [name for name in names if {".so", ".a"} & set(Path(name).suffixes)]
    print(f"{wheel.name}: {wheel.stat().st_size / 1e6:.1f} MB, with", *libraries, flush=True)
    assert wheel.stat().st_size < WHEEL_LIMIT_BYTES
    assert {"trunkline/py.typed", "trunkline/_core.pyi"} <= set(names)
    assert len(libraries) == 1
    if sys.version_info >= (3, 12) and "t" not in sys.abiflags:
        assert "-cp312-abi3-" in wheel.name and libraries == ["trunkline/_core.abi3.so"]
    return wheel


def check(route, sdist):
    programs = new_environment(route)
    python = programs / "python"
    sources = {"sdist": sdist, "git": f"git+{ROOT.as_uri()}"}
    source = build_wheel(python, sdist) if route == "wheel" else sources[route]
    run(python, "-m", "pip", "install", "--no-cache-dir", *SETTINGS, source)
    run(programs / "trunkline", "info")
    run(programs / "trunkline", "demo")
    run(python, "-c", WITHOUT_TORCH)

    if not TORCH.exists():
        run(python, "-m", "pip", "install", "--quiet", "--no-compile", f"--target={TORCH}", "torch")
    site = next(programs.parent.glob("lib/python*/site-packages"))
    (site / "torch.pth").write_text(f"{TORCH}\n")
    run(programs / "trunkline", "demo")
    run(python, "-c", WITH_TORCH)


if __name__ == "__main__":
    routes = sys.argv[1:]
    if not routes or set(routes) - {"wheel", "sdist", "git"}:
        sys.exit(__doc__)
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ.update(TMPDIR=folder, CCACHE_BASEDIR=folder)
        sdist = build_sdist()
        for route in routes:
            check(route, sdist)
    print("Installed and ran from:", *routes)
