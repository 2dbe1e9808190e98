PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-integration test-learning test-all test-newest test-lowest test-lerobot
.PHONY: test-metaworld bytecode lint docs

# The demo's installation compiles nothing, so Python has to keep the bytecode of what it imports.
demo: .venv/runnable
	PYTHONDONTWRITEBYTECODE= $(BIN)/rlplatform run tdmpc-pendulum

# The quick tier: logic in one process, with no Ray.
test: bytecode
	$(PYTEST) -n 2 -m "not integration and not learning"

# These tests often wait for the processes that they start, so three run at once.
test-integration: bytecode
	$(PYTEST) -n 3 -m "integration and not learning"

test-learning: bytecode
	$(PYTEST) -n 2 -m learning

test-all: test test-integration test-learning

# A tiny run of everything, with the newest or the lowest versions that pyproject.toml allows. Each
# has an environment of several gigabytes, which is removed afterwards.
test-newest: RESOLUTION := highest
test-lowest: RESOLUTION := lowest-direct
test-newest test-lowest: $(BIN)/uv
	$(PYTHON) -m venv --clear --without-pip build/$@
	trap 'rm -rf build/$@' EXIT && export UV_PYTHON=build/$@/bin/python && \
	$(BIN)/uv pip install --quiet --only-binary :all: --resolution $(RESOLUTION) \
		-r pyproject.toml --extra onnx --extra umi && \
	$(BIN)/uv pip install --quiet pytest hypothesis -e . && \
	PYTHONDONTWRITEBYTECODE= build/$@/bin/pytest tests/smoke.py

# That one environment can hold both. Nothing is installed.
test-lerobot: $(BIN)/uv
	echo 'lerobot[dataset,training,transformers-dep,pusht]>=0.6,<0.7' | $(BIN)/uv pip compile --quiet \
		--python-version 3.12 --extra mujoco --extra dmcontrol --extra pusht --extra onnx \
		--extra envpool --extra umi pyproject.toml - >/dev/null

# Meta-World pins another MuJoCo, so the two go into a folder that comes first on Python's path.
test-metaworld: bytecode
	rm -rf build/metaworld
	grep -v '^mujoco==' constraints.txt \
		| $(BIN)/uv pip compile --quiet --extra metaworld --constraints - pyproject.toml \
		| grep -E '^(metaworld|mujoco)==' \
		| $(BIN)/uv pip install --quiet --no-deps --target build/metaworld --requirements -
	export PYTHONPATH=$(CURDIR)/build/metaworld && $(BIN)/python -c 'import metaworld' && \
	$(BIN)/pytest -k metaworld -m "not learning"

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

# uv installs several times as fast as pip, but does not read pip's settings. It is told of a mirror
# or a folder of wheels, and if it still fails, pip takes over.
from_pip = $$($(BIN)/pip config list | sed -n "s/^[^.]*\.$(1)='\(.*\)'$$/--$(1) \1/p" | head -n 1)
install = $(BIN)/uv pip install --quiet --python $(BIN)/python -c constraints.txt -e '$(1)' \
	$(call from_pip,index-url) $(call from_pip,find-links) \
	|| $(BIN)/pip install --quiet --no-compile --disable-pip-version-check -c constraints.txt -e '$(1)'

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15) and "rlplatform needs Python 3.11 to 3.14. Name one, as in: make PYTHON=python3.12")'
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet --disable-pip-version-check uv || true

# Each stamp is written last, so an install that was interrupted is tried again.
.venv/runnable: pyproject.toml constraints.txt | $(BIN)/uv
	@echo "Installing rlplatform into .venv."
	@$(call install,.)
	@touch $@

.venv: .venv/installed ;

.venv/installed: pyproject.toml constraints.txt | $(BIN)/uv
	@echo "Installing rlplatform, its extras and its tools into .venv. This takes a few minutes."
	@$(call install,.[dev])
	@$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests/' .venv/lib || true
	@touch $@ .venv/runnable
