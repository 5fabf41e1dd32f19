# Slow, so not in CI: docs/install.md. The environment chooses the compilers.

ROUTES ?= wheel sdist git

.PHONY: test-install

test-install:
	@$(NEED) g++ git ccache python3 python3-venv python3-dev
	$(CCACHE) CMAKE_ARGS="$(addprefix -D,$(LAUNCHERS)) $$CMAKE_ARGS" \
	  $(PYTHON) tests/install/routes.py $(ROUTES)
