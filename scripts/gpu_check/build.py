"""The steps that compile the tests and the Python extension, once and without a network."""

import os
import shutil
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from gpu_check import machine, supplies
from gpu_check.layout import Layout
from gpu_check.machine import ROOT
from gpu_check.runner import Stage, Step

PREPARE = "run `make gpu-check-prepare` where there is a network"
CORES = len(os.sched_getaffinity(0))


def lacks_packages(*names: str) -> str:
    missing = [name for name in names if not find_spec(name)]
    remedy = "install it" if {"torch", "numpy"} & set(missing) else PREPARE
    return f"{sys.executable} lacks {', '.join(missing)}; {remedy}" if missing else ""


class Build:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        installed = machine.has_header("gtest/gtest.h")
        self._googletest = None if installed else supplies.googletest_source()
        self._no_tests = "" if installed or self._googletest else f"no GoogleTest; {PREPARE}"
        self._no_extension = lacks_packages("nanobind")
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            self._no_extension = f"{sys.executable} has no Python.h; install python3-dev"
        imported = find_spec("trunkline")
        if imported and imported.origin != str(layout.package / "__init__.py"):
            self._no_extension = f"an editable install hides the new build: {imported.origin}"

    def lacks_program(self, program: Path) -> str:
        return self._no_tests or ("" if program.exists() else f"{program.name} was not built")

    def lacks_extension(self) -> str:
        built = any(self.layout.package.glob("_core*.so"))
        return self._no_extension or ("" if built else "the Python extension was not built")

    def stages(self) -> list[Stage]:
        stages = []
        if self._googletest:
            stages.append(Stage(10, [self._build_googletest(self._googletest)], at_least=40))
        return [
            *stages,
            Stage(10, [self._configure()], at_least=40),
            Stage(70, [self._compile()], at_least=270),
        ]

    def _lacks_tools(self) -> str:
        tools = {"cmake": shutil.which("cmake"), "nvcc": machine.cuda_tool("nvcc")}
        missing = [name for name, path in tools.items() if not path]
        return f"no {' and no '.join(missing)} on PATH" if missing else ""

    def _build_googletest(self, source: Path) -> Step:
        folder = self.layout.googletest
        generator = "Ninja" if shutil.which("ninja") else "Unix Makefiles"
        options = ["-DBUILD_GMOCK=OFF", "-DCMAKE_POSITION_INDEPENDENT_CODE=ON"]
        options += ["-DCMAKE_CXX_STANDARD=20", f"-DCMAKE_INSTALL_PREFIX={folder}"]
        command: list[str | Path] = ["ctest", "--build-and-test", source, folder / "cmake"]
        command += ["--build-generator", generator, "--build-target", "install", "--build-noclean"]
        return Step(
            "googletest", [[*command, "--build-options", *options]], obstacle=self._lacks_tools
        )

    def _configure(self) -> Step:
        layout = self.layout
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_CUDA_COMPILER": machine.cuda_tool("nvcc"),
            "CMAKE_CUDA_FLAGS": "--threads=0",  # a file's architectures side by side
            "TRUNKLINE_CUDA": "ON",
            "TRUNKLINE_TESTS": not self._no_tests,
            "SKBUILD": not self._no_extension,  # adds the extension, as under pip
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": layout.package,
            "Python_EXECUTABLE": sys.executable,
        }
        if self._googletest:
            settings["GTest_ROOT"] = layout.googletest
        if nanobind := find_spec("nanobind"):
            settings["nanobind_DIR"] = Path(nanobind.origin or "").with_name("cmake")
        command: list[str | Path] = [
            "cmake",
            "-S",
            ROOT,
            "-B",
            layout.build,
            "--no-warn-unused-cli",
        ]
        command += [f"-D{name}={value}" for name, value in settings.items()]
        command += ["-GNinja"] if shutil.which("ninja") else []
        return Step("configure", [command], obstacle=self._lacks_tools)

    def _compile(self) -> Step:
        targets = ["trunkline"]
        targets += [] if self._no_extension else ["_core"]
        targets += [] if self._no_tests else ["native_tests", "gpu_instruction_tests"]
        keep_going = ["-k", "0"] if shutil.which("ninja") else ["-k"]
        command: list[str | Path] = ["cmake", "--build", self.layout.build, f"-j{CORES}"]
        return Step(
            "build",
            [[*command, "--target", *targets, "--", *keep_going]],
            obstacle=self._lacks_tools,
        )
