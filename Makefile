PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(wildcard cgraph/*/native/*.[ch] cgraph/_native/*.c)
LOCAL := $(BIN)/python -m tools.local_only

# Without cached bytecode, every actor would compile all that it imports.
export PYTHONDONTWRITEBYTECODE =

.PHONY: install demo test test-gpu lint bench bench-gpu chaos soak
.PHONY: test-floors gpu-kit gpu-check mutants coverage

install: .venv/built

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# The packages for CUDA 12 and 13 install the same files, so those for 12 must go first.
.venv/installed: pyproject.toml | $(BIN)/pip
	! $(BIN)/pip show --quiet nvidia-nccl-cu12 2>/dev/null || \
		$(BIN)/pip uninstall --quiet --yes cupy-cuda12x nvidia-nccl-cu12 nvidia-nccl-cu13
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv/built: .venv/installed setup.py $(NATIVE)
	$(BIN)/python setup.py --quiet build_ext --inplace --force
	touch $@

# The demo imports few of its packages' modules, and compiling them all would take minutes.
.venv/demo: pyproject.toml setup.py $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[demo]'
	touch $@

# make demo PROMPT="Once upon a time"
demo: .venv/demo
	$(LOCAL) $(BIN)/python examples/pipeline_decode.py $${PROMPT:+"$$PROMPT"}

test: install
	$(BIN)/python -m pytest $(ARGS)

test-gpu: install
	$(BIN)/python -m pytest -m gpu -rs $(ARGS)

# make test-floors ARGS="oldest --python /path/to/python3.10"
test-floors:
	$(PYTHON) -m tools.floors $(ARGS)

# These two use no venv: one made on a GPU host would not see that host's torch.
gpu-kit:
	$(PYTHON) -m tools.gpu_kit $(ARGS)

gpu-check:
	$(PYTHON) -m checks.gpu $(ARGS)

mutants: install
	$(BIN)/python -m checks.mutants $(ARGS)

coverage: install
	$(BIN)/python -m checks.device_coverage $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make bench ARGS="echo chain"
bench: install .venv/peers
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu: install
	$(BIN)/python -m benchmarks --gpu $(ARGS)

# The benchmarks leave out any of these peers that won't install.
.venv/peers: .venv/installed
	-$(BIN)/pip install --quiet --editable '.[dev,bench]'
	touch $@

# make chaos ARGS="--rounds 20 --seed 7"
chaos soak: install
	$(BIN)/python -m checks.$@ $(ARGS)
