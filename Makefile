# Each target does its own set-up, in .venv/ and build/. docs/testing.md describes them.

PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

BIN := .venv/bin
NEED := PYTHON=$(PYTHON) scripts/need.sh
CTEST := ctest --output-on-failure --no-tests=error -j $(JOBS) --test-dir
PACKAGE_SOURCES := CMakeLists.txt pyproject.toml \
                   $(shell find cmake include python src -type f -not -name '*.pyc')
CPP_FILES := $(shell find examples include python src tests -type f \
               \( -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu' \))

.PHONY: demo gpu-check gpu-check-prepare test test-cpp test-sanitize test-emulated test-python \
        lint lint-format lint-cpp lint-python format clean
.NOTPARALLEL:

demo: .venv/installed
	$(BIN)/trunkline demo

test: test-cpp test-sanitize test-emulated test-python

test-cpp: build-native
	$(CTEST) build/native -LE emulated

test-sanitize: build-sanitize
	$(CTEST) build/sanitize -LE emulated -E 'weak_symbols|model_[1-9]'

test-emulated: build-native build-aarch64
	$(CTEST) build/native -L emulated --no-tests=ignore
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

lint-format: .venv/installed-test
	@$(NEED) clang-format
	@clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff format --check

lint-python: .venv/installed-test
	$(BIN)/ruff check
	$(BIN)/mypy

lint-cpp: .venv/installed-test configure-native configure-aarch64
	@$(NEED) clang-tidy libomp-dev
	$(BIN)/python scripts/tidy.py build/native build/python build/aarch64

format: .venv/installed-test
	@$(NEED) clang-format
	@clang-format -i $(CPP_FILES)
	$(BIN)/ruff format

clean:
	rm -rf build .venv

# The tests' package is the native build's objects once more, so they come from a cache.

CCACHE := CCACHE_DIR=$(CURDIR)/build/ccache CXX=$${CXX:-c++}
LAUNCHERS := CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache

# The Python package, installed as a user would install it.

PIP_INSTALL := SKBUILD_BUILD_DIR=build/python CMAKE_EXPORT_COMPILE_COMMANDS=ON $(BIN)/pip install

$(BIN)/pip:
	@$(NEED) g++ python3 python3-venv python3-dev
	$(PYTHON) -m venv .venv

.venv/installed: $(PACKAGE_SOURCES) | $(BIN)/pip
	$(PIP_INSTALL) .
	@touch $@

.venv/installed-test: $(PACKAGE_SOURCES) | $(BIN)/pip
	@$(NEED) ccache
	$(CCACHE) $(PIP_INSTALL) '.[test]' nanobind \
	  $(addprefix --config-settings=cmake.define.,$(LAUNCHERS) TRUNKLINE_WERROR=ON)
	@touch $@ .venv/installed

# The C++ builds: build-NAME configures and builds build/NAME.

SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all

native_PACKAGES := libgtest-dev qemu-user
native_OPTIONS := -DCMAKE_BUILD_TYPE=Release -DTRUNKLINE_WERROR=ON
sanitize_PACKAGES := libgtest-dev
sanitize_OPTIONS := -DCMAKE_BUILD_TYPE=Sanitize -DCMAKE_CXX_FLAGS='-O1 -g1 $(SANITIZERS)' \
                    -DTRUNKLINE_CUDA=OFF
aarch64_PACKAGES := g++-aarch64-linux-gnu googletest qemu-user
aarch64_OPTIONS := $(native_OPTIONS) -DTRUNKLINE_CUDA=OFF -DTRUNKLINE_ARM_FP16=ON \
                   --no-warn-unused-cli --toolchain cmake/aarch64-linux-gnu.cmake

configure-%:
	@$(NEED) g++ cmake ninja-build ccache $($*_PACKAGES)
	$(CCACHE) cmake -B build/$* -G Ninja -DTRUNKLINE_TESTS=ON -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
	  $(addprefix -D,$(LAUNCHERS)) $($*_OPTIONS)

build-%: configure-%
	$(CCACHE) cmake --build build/$* -j $(JOBS)

include tests/vllm/rules.mk
