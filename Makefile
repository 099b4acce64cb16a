PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint test-slow test-slurm test-learning check-device extras

demo: $(VENV)/.core  ## Train on CartPole, into a new folder under runs/
	$(BIN)/reverie train CartPole-v1

# Most of the tests' time is compilation.
test: $(VENV)/.dev  ## Every quick test; those of an extra that is not installed are skipped
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: $(VENV)/.dev extras
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 $(BIN)/pytest -m slow --numprocesses 2

test-slurm: $(VENV)/.dev
	$(BIN)/pytest -m slurm

test-learning: $(VENV)/.dev extras  ## Check that the default settings learn; about two hours on two cores
	$(BIN)/pytest -m learning --capture no

check-device: $(VENV)/.dev extras  ## Checks and timings for a GPU; on a CPU, the same at small sizes
	$(BIN)/python benchmarks/device.py

extras: $(VENV)/.extras  ## Add every extra but cuda

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable . && touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[dev]' && touch $@

$(VENV)/.extras: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[atari,dmc,gymnax,brax,onnx,slurm,wandb]' && touch $@
