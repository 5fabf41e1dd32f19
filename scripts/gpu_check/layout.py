"""Where the check keeps things, and how its steps find them."""

import importlib
import os
import shutil
import sys
from pathlib import Path

from gpu_check import supplies
from gpu_check.machine import ROOT


class Layout:
    def __init__(self, folder: Path) -> None:
        self.build = folder / "cmake"
        self.googletest = folder / "googletest"
        self.site = folder / "site"
        self.package = self.site / "trunkline"
        self.logs = folder / "logs"
        self.native_tests = self.build / "tests/cpp/native_tests"
        self.instruction_tests = self.build / "tests/cuda_model/tests/gpu_instruction_tests"

    def figures(self, step: str) -> Path:
        return self.logs / f"{step}.json"

    def set_up(self) -> None:
        """Keeps the compiled objects, but nothing that could pass for a product of this run."""
        for folder in (self.site, self.logs):
            shutil.rmtree(folder, ignore_errors=True)
        for program in (self.native_tests, self.instruction_tests):
            program.unlink(missing_ok=True)
        self.logs.mkdir(parents=True)
        built = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.copytree(ROOT / "python/trunkline", self.package, ignore=built)
        supplies.unpack_missing(self.site)

        sys.path.insert(0, str(self.site))
        importlib.invalidate_caches()
        paths = [str(self.site), str(ROOT / "scripts"), os.environ.get("PYTHONPATH")]
        os.environ.update(
            PYTHONPATH=os.pathsep.join(filter(None, paths)),
            PYTHONUNBUFFERED="1",
            PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
            CUDA_DEVICE_ORDER="PCI_BUS_ID",  # as nvidia-smi counts
        )
        os.environ.pop("TRUNKLINE_GPU_KERNEL", None)
