PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# gymnax and Brax hold JAX, Gymnasium and MuJoCo back, so they have an environment of their own.
SIMULATORS := $(VENV)/simulators
SIMULATED := gymnax or brax

.PHONY: demo test test-simulators lint test-slow test-slurm test-learning check-device extras

demo: $(VENV)/.core  ## Train on CartPole, into a new folder under runs/
	$(BIN)/reverie train CartPole-v1

# Most of the tests' time is compilation.
test: $(VENV)/.dev  ## Every quick test; those of an extra that is not installed are skipped
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test-simulators: $(SIMULATORS)/.installed  ## The quick tests of gymnax and Brax
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 $(SIMULATORS)/bin/pytest -k '$(SIMULATED)' tests/test_collect.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: $(VENV)/.dev extras $(SIMULATORS)/.installed
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 $(BIN)/pytest -m slow --numprocesses 2
	$(SIMULATORS)/bin/pytest -m slow -k 'offline or hidden or losses' tests/test_studies.py

test-slurm: $(VENV)/.dev
	$(BIN)/pytest -m slurm

test-learning: $(VENV)/.dev extras $(SIMULATORS)/.installed  ## Check that the default settings learn; about two hours on two cores
	$(BIN)/pytest -m learning -k 'not ($(SIMULATED))' --capture no
	$(SIMULATORS)/bin/pytest -m learning -k '$(SIMULATED)' --capture no

check-device: $(VENV)/.dev extras  ## Checks and timings for a GPU; on a CPU, the same at small sizes
	$(BIN)/python benchmarks/device.py

extras: $(VENV)/.extras  ## Add every extra but cuda, gymnax and brax

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable . && touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[dev]' && touch $@

$(VENV)/.extras: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[atari,dmc,onnx,slurm,wandb]' && $(PIP) --no-deps dm-control && touch $@

$(SIMULATORS)/.installed: pyproject.toml constraints-simulators.txt
	$(PYTHON) -m venv $(SIMULATORS)
	$(SIMULATORS)/bin/python -m pip install --quiet --constraint constraints-simulators.txt --editable '.[gymnax,brax]' hypothesis 'minari[hdf5]' pytest && touch $@
