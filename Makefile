PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench docs figures wheels

demo: $(VENV)/.ready
	$(BIN)/mf-scale demo $(ARGS)

# Small problems gain more from processes than from threads, and a third one keeps two cores busy while
# tests wait for a compiler or for ranks. Without cached bytecode, each would compile torch anew.
test: $(VENV)/.ready
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 3 --dist loadfile \
		--ignore tests/bench $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy mf_scale
	$(BIN)/lint-imports

bench: $(VENV)/.ready
	$(BIN)/python -m bench $(ARGS)

# What a machine with torch for CUDA 13 usually lacks for python -m bench.gpu.
wheels:
	$(PYTHON) -m pip wheel --no-deps --wheel-dir build/wheels pykeops keopscore gymnasium \
		farama-notifications 'nvidia-cuda-crt==13.0.*' 'nvidia-cuda-cccl==13.0.*'

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict $(ARGS)

# Runs the worked example's own code, which prints its verdict and draws its plots.
figures: $(VENV)/.ready
	mkdir -p build/example
	sed -n '/^```python/,/^```/{/^```/!p;}' docs/guide/steer/example.md > build/example/run.py
	cd build/example && $(abspath $(BIN))/python run.py
	cp build/example/*.png docs/images/

$(VENV)/.docs: $(VENV)/.ready
	$(BIN)/pip install --quiet --no-compile --editable '.[docs]'
	touch $@

# torch goes in first, so that no other package pulls a different build. Most modules are never
# imported, so only torch's are compiled ahead, on the core that pip leaves idle.
$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile torch==2.13.0
	$(BIN)/python -m compileall -qq $(VENV)/lib/*/site-packages/torch & \
		$(BIN)/pip install --quiet --no-compile --editable '.[dev]' && wait
	touch $@
