PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench

demo: $(VENV)/.ready
	$(BIN)/mf-scale demo $(ARGS)

# Small problems gain more from two processes than from two threads. Without cached bytecode,
# each of the tests' processes would compile torch anew.
test: $(VENV)/.ready
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy mf_scale
	$(BIN)/lint-imports

bench: $(VENV)/.ready
	$(BIN)/python -m bench $(ARGS)

# torch goes in first, so that no other package pulls a different build. Most modules are never
# imported, so compiling them ahead would be wasted.
$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile torch==2.13.0
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@
