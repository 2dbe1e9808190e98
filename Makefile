PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-integration test-learning test-all bytecode lint docs

demo: .venv
	$(BIN)/rlplatform run tdmpc-pendulum

# The quick tier: logic in one process, with no Ray.
test: bytecode
	$(PYTEST) -n 2 -m "not integration and not learning"

# These tests often wait for the processes that they start, so three run at once.
test-integration: bytecode
	$(PYTEST) -n 3 -m "integration and not learning"

test-learning: bytecode
	$(PYTEST) -n 2 -m learning

test-all: test test-integration test-learning

# Where Python is told to write no bytecode, each process of a test would compile the source again.
bytecode: .venv
	@$(BIN)/python -m compileall -qq rlplatform examples tests

lint: .venv
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv
	$(BIN)/python docs/generate_reference.py

# SeaweedFS is the S3 server of the tests, which skip without it.
.tools:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools --channel conda-forge seaweedfs=4.18

# The stamp is written last, so an install that was interrupted is tried again.
.venv: .venv/installed ;

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rlplatform needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12")'
	@echo "Installing into .venv. The first time, this takes a few minutes."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --disable-pip-version-check -c constraints.txt -e '.[dev]'
	@# Compiling is most of an install, and pip would do it on one core.
	@$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests/' .venv/lib || true
	@touch $@
