PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu lint benchmark install

demo: install
	$(BIN)/python pretrain_llama.py --tp 2 --pp 2 --device cpu

test: .venv/dev-installed
	$(BIN)/python -m pytest

test-gpu: .venv/dev-installed
	$(BIN)/python -m pytest -m gpu

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/dev-installed
	$(BIN)/python -m benchmarks.train $(ARGS)

install: .venv/installed

.venv/installed: pyproject.toml setup.py $(wildcard csrc/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable .
	touch $@

# megatron-core is only a reference for the tests; its own requirements are for GPUs.
.venv/dev-installed: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps megatron-core==0.16.1
	touch $@
