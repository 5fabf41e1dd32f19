# Each target does its own set-up, in .venv/ and build/. docs/testing.md describes them.

PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

BIN := .venv/bin
NEED := PYTHON=$(PYTHON) scripts/need.sh
# Stages that use every core give way to those that cannot, so that none of those is left for last.
WIDE := nice -n 10
CTEST := $(WIDE) ctest --output-on-failure --no-tests=error -j $(JOBS) --test-dir
PACKAGE_SOURCES := CMakeLists.txt pyproject.toml \
                   $(shell find cmake include python src -type f -not -name '*.pyc')
CPP_FILES := $(shell find examples include python src tests -type f \
               \( -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu' \))

.PHONY: demo gpu-check gpu-check-prepare test test-cpp test-sanitize test-emulated test-python \
        build-library lint lint-format lint-cpp lint-python format clean

# `make test` and `make lint` start each stage as soon as they can, and print it when it ends.
ifeq ($(filter-out test lint,$(or $(MAKECMDGOALS),demo)),)
MAKEFLAGS += --jobs --output-sync=target
export OMP_WAIT_POLICY := passive
WHEN_CACHED := build-library
else
.NOTPARALLEL:
endif

demo: .venv/installed
	$(BIN)/trunkline demo

test: test-cpp test-sanitize test-emulated test-python

# CTest writes to the folder that it is given, so each of these has another.

test-cpp: build-native
	$(CTEST) build/native -LE 'emulated|sanitize'

test-sanitize: build-native
	$(CCACHE) $(WIDE) cmake --build build/native -j $(JOBS) --target sanitized
	$(CTEST) build/native/tests -L sanitize

test-emulated: build-native build-aarch64
	$(CTEST) build/native/tests/cpp -L emulated --no-tests=ignore
	$(CTEST) build/aarch64

test-python: .venv/installed-test
	$(BIN)/pytest

# These two leave .venv/ alone, and the first installs and downloads nothing: docs/gpu-check.md.
GPU_CHECK := PYTHONPATH=scripts$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m gpu_check

gpu-check:
	@$(GPU_CHECK) $(OPTIONS)

gpu-check-prepare:
	@$(NEED) googletest
	@$(GPU_CHECK).supplies

lint: lint-format lint-python lint-cpp

lint-format: .venv/dependencies
	@$(NEED) clang-format
	@clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff format --check

lint-python: .venv/dependencies
	$(BIN)/ruff check
	$(BIN)/mypy

lint-cpp: .venv/installed-test configure-native configure-aarch64
	@$(NEED) clang-tidy libomp-dev
	$(WIDE) $(BIN)/python scripts/tidy.py build/native build/python build/aarch64

format: .venv/dependencies
	@$(NEED) clang-format
	@clang-format -i $(CPP_FILES)
	$(BIN)/ruff format

clean:
	rm -rf build .venv

# The tests' package is the native build's objects once more, so they come from a cache.
# ccache takes nvcc's -gencode for -g, and would then tell the two builds' folders apart.

CCACHE := CCACHE_DIR=$(CURDIR)/build/ccache CCACHE_NOHASHDIR=1 CCACHE_DEPEND=1 CXX=$${CXX:-c++}
LAUNCHERS := CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache

# The Python package, installed as a user would install it.

PIP_INSTALL := SKBUILD_BUILD_DIR=build/python CMAKE_EXPORT_COMPILE_COMMANDS=ON $(BIN)/pip install

# The tests' packages are not compiled by pip, so Python must keep what it compiles on import.
unexport PYTHONDONTWRITEBYTECODE

$(BIN)/pip:
	@$(NEED) g++ python3 python3-venv python3-dev
	$(PYTHON) -m venv .venv

.venv/installed: $(PACKAGE_SOURCES) | $(BIN)/pip
	$(PIP_INSTALL) .
	@touch $@

# With a package that has no extension yet, so that the download need not wait for the compiler.
.venv/dependencies: pyproject.toml | $(BIN)/pip
	@rm -f .venv/installed
	$(BIN)/pip install --no-compile '.[test]' nanobind \
	  --config-settings=wheel.cmake=false --config-settings=wheel.py-api=py3
	@touch $@

.venv/installed-test: $(PACKAGE_SOURCES) .venv/dependencies | $(WHEN_CACHED)
	@$(NEED) ccache
	$(CCACHE) $(PIP_INSTALL) --no-deps . \
	  $(addprefix --config-settings=cmake.define.,$(LAUNCHERS) TRUNKLINE_WERROR=ON)
	@touch $@ .venv/installed

# The C++ builds: build-NAME configures and builds build/NAME.

native_PACKAGES := libgtest-dev qemu-user
native_OPTIONS := -DTRUNKLINE_SANITIZED_TESTS=ON
aarch64_PACKAGES := g++-aarch64-linux-gnu googletest qemu-user
aarch64_OPTIONS := -DTRUNKLINE_CUDA=OFF -DTRUNKLINE_ARM_FP16=ON \
                   --no-warn-unused-cli --toolchain cmake/aarch64-linux-gnu.cmake

configure-%:
	@$(NEED) g++ cmake ninja-build ccache $($*_PACKAGES)
	$(CCACHE) cmake -B build/$* -G Ninja -DTRUNKLINE_TESTS=ON -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
	  -DCMAKE_BUILD_TYPE=Release -DTRUNKLINE_WERROR=ON $(addprefix -D,$(LAUNCHERS)) $($*_OPTIONS)

build-%: configure-%
	$(CCACHE) $(WIDE) cmake --build build/$* -j $(JOBS)

# The Python tests wait for this part alone.
build-library: configure-native
	$(CCACHE) cmake --build build/native -j $(JOBS) --target trunkline

build-native: build-library

# So that no build waits for the cross compiler's download.
configure-aarch64: | configure-native

include tests/install/rules.mk
include tests/vllm/rules.mk
include tests/clang/rules.mk
