# The vLLM plugin's tests: docs/vllm.md. vLLM's own dependencies are gigabytes of GPU libraries and
# another PyTorch. So build/vllm holds only vLLM and what it imports, and sees .venv for the rest.

VLLM_PYTHON := build/vllm/bin/python
VLLM_PIP := $(VLLM_PYTHON) -m pip install --quiet --no-compile --disable-pip-version-check
VLLM_PYTEST := VLLM_TARGET_DEVICE=cpu $(VLLM_PYTHON) -m pytest tests/vllm
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.PHONY: test-vllm test-vllm-slow

# vLLM needs Python 3.11.
ifeq ($(shell $(PYTHON) -c 'import sys; print(sys.version_info >= (3, 11))' 2>/dev/null),True)
test: test-vllm
endif

test-vllm: .venv/installed-test build/vllm/installed
	$(VLLM_PYTEST)

test-vllm-slow: .venv/installed-test build/vllm/installed
	$(VLLM_PYTEST) -m slow

build/vllm/installed: tests/vllm/requirements.txt tests/vllm/rules.mk | .venv/installed-test
	$(BIN)/python -m venv --clear --without-pip build/vllm
	$(BIN)/python $(SITE_PACKAGES) > "$$($(VLLM_PYTHON) $(SITE_PACKAGES))/trunkline-tests.pth"
	$(VLLM_PIP) -r tests/vllm/requirements.txt
	$(VLLM_PIP) --no-deps vllm==0.36.0 compressed-tensors==0.20.1
	@touch $@
