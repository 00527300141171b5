PINNED_PYTHON := python$(shell cat .python-version)
first_usable = $(shell for name in $(1); do $$name -c 'import ensurepip' 2>/dev/null && echo $$name && break; done)

PYTHON ?= $(or $(call first_usable,$(PINNED_PYTHON) python3.13 python3.12 python3.11 python3.10),$(error \
	found no Python 3.10 to 3.14 with its venv module, and onnxruntime has no build for 3.15 yet))
# Some pinned releases have dropped the boards' Python versions, so those install the newest release that they support.
PINS ?= $(shell test -x $(BIN)/$(PINNED_PYTHON) && echo --constraint constraints.txt)
# onnxruntime 1.17, which JetPack 5 runs, has builds for these. Without one of them its tests are skipped.
OLD_PYTHON := $(call first_usable,python3.12 python3.11 python3.10)

VENV ?= .venv
BIN := $(VENV)/bin
OLD_RUNTIME := .venv-old-onnxruntime
FLOWER := .venv-flower
ARM := .venv-arm
LOWEST := .venv-lowest
LOWEST_PYTHON ?= python3.10

export ORT_DISABLE_TELEMETRY := 1
# The tests start hundreds of processes, which would each compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-arm test-gpu test-lowest lint bench

demo: $(VENV)/demo.installed
	$(BIN)/fedbn-sim demo

# One thread per process: torch's idle threads would otherwise spin on the cores of the other test processes.
test: $(VENV)/dev.installed $(if $(OLD_PYTHON),$(OLD_RUNTIME)/installed)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=logical --maxprocesses=4 $(TESTS)

test-arm: $(VENV)/dev.installed $(ARM)/installed
	FEDBN_ARM_VENV=$(ARM) $(BIN)/pytest --numprocesses=2 --dist=loadgroup tests/arm $(ARM_TESTS)

test-lowest: $(LOWEST)/installed
	OMP_NUM_THREADS=1 $(LOWEST)/bin/pytest tests/compatibility tests/contracts/test_tracers.py

test-gpu: $(VENV)/dev.installed
	FEDBN_TEST_GPU=1 $(BIN)/pytest --numprocesses=logical --maxprocesses=4 tests/gpu tests/documentation

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/dev.installed $(FLOWER)/installed
	$(BIN)/python -m benchmarks.versus_flower --flower $(FLOWER) $(if $(DATA),--data $(DATA))

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	@# Without a GPU, take a CPU build of torch if any of pip's indexes has one. The default build includes 3 GB of CUDA.
	@command -v nvidia-smi >/dev/null || { \
		pinned=$$(test -x $(BIN)/$(PINNED_PYTHON) && sed -n 's/^torch==//p' constraints.txt); \
		version=$$($(BIN)/pip index versions torch 2>/dev/null | grep -oE "$${pinned:-[0-9.]+}\+cpu" | head -n 1); \
		if [ -n "$$version" ]; then $(BIN)/pip install --quiet --no-deps "torch==$$version"; \
		else echo "pip's indexes have no CPU build of torch: see docs/first-fleet.md to avoid the CUDA build"; fi; }

$(VENV)/%.installed: setup.cfg constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet $(PINS) --editable '.[$*]'
	touch $@

$(OLD_RUNTIME)/installed:
	$(OLD_PYTHON) -m venv $(OLD_RUNTIME)
	$(OLD_RUNTIME)/bin/pip install --quiet onnxruntime==1.17.3 numpy==1.26.4 msgspec pillow
	touch $@

# These are the two commands that docs/first-fleet.md gives for a Raspberry Pi. pip itself runs under emulation.
$(ARM)/installed: setup.cfg tests/arm/create_environment.sh | $(BIN)/python
	rm -rf $(ARM)
	tests/arm/create_environment.sh $(ARM)
	$(BIN)/pip --python $(ARM)/bin/python install --quiet --no-compile torch==2.9.1
	$(BIN)/pip --python $(ARM)/bin/python install --quiet --no-compile --editable '.[train]'
	touch $@

# Each dependency is pinned to its lower bound in setup.cfg.
$(LOWEST)/installed: setup.cfg
	$(LOWEST_PYTHON) -m venv --clear $(LOWEST)
	sed -nE 's/^ +([a-z0-9-]+)>=([0-9.]+).*/\1==\2/p' setup.cfg >$(LOWEST)/constraints.txt
	$(LOWEST)/bin/pip install --quiet --no-compile --constraint $(LOWEST)/constraints.txt \
		--editable '.[train,server,camera]' pytest pytest-timeout
	touch $@

# Flower gets the same Python and the same build of torch as we have.
$(FLOWER)/installed: $(VENV)/dev.installed
	$(BIN)/python -m venv --clear $(FLOWER)
	$(FLOWER)/bin/pip install --quiet flwr==1.42.0 "$$($(BIN)/pip freeze | grep '^torch[= ]')"
	touch $@
