PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(wildcard cgraph/channels/native/*)
LOCAL := $(BIN)/python -m tools.local_only

.PHONY: install demo test test-gpu lint bench bench-gpu chaos soak

install: .venv/built

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv/built: .venv/installed setup.py $(NATIVE)
	$(BIN)/python setup.py --quiet build_ext --inplace --force
	touch $@

# make demo PROMPT="Once upon a time"
demo: install
	$(LOCAL) $(BIN)/python examples/pipeline_decode.py $${PROMPT:+"$$PROMPT"}

test: install
	$(BIN)/python -m pytest $(ARGS)

test-gpu: install
	$(BIN)/python -m pytest -m gpu -rs $(ARGS)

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
