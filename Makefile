PYTHON ?= python3
BIN := .venv/bin
# The tests start Python hundreds of times, and each start would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-gpu gpu-report test-tokenizers-1 test-installs test-torch test-combinations fuzz lint benchmark install

demo: install
	$(BIN)/python pretrain_llama.py --tp 2 --pp 2 --device cpu

# On two cores, a third worker fills the time in which tests wait for a timeout.
test: .venv/dev-installed
	$(BIN)/python -m pytest -n 3 --dist worksteal

# The empty cache proves that these tests need no download.
test-quick: .venv/dev-installed
	HF_HUB_OFFLINE=1 HF_HOME=$$(mktemp -d) $(BIN)/python -m pytest -n 2 --dist worksteal -m quick $(ARGS)

test-gpu: .venv/dev-installed
	$(BIN)/python -m pytest -m gpu

# A machine with GPUs often has its own torch and no network, so this installs nothing.
gpu-report:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_report $(ARGS)

# transformers holds .venv at tokenizers 0.x. The data tools need no torch, so a small second environment has 1.x.
test-tokenizers-1: .venv-tokenizers-1/installed
	.venv-tokenizers-1/bin/python -m pytest --confcutdir tests/data \
		tests/data/test_tokenizer.py tests/data/test_readers.py tests/data/test_preprocess.py tests/data/test_tools.py \
		tests/utils/test_hub.py

test-installs:
	PYTHON=$(PYTHON) tests/installs.sh

# make test-torch TORCH=2.11.0 runs the core tests with that release laid over .venv. PyPI's builds take 5 GB each.
test-torch: .venv/dev-installed
	test -d .venv-torch-$(TORCH) || $(BIN)/pip install --quiet --target .venv-torch-$(TORCH) torch==$(TORCH)
	PYTHONPATH=$(CURDIR)/.venv-torch-$(TORCH) $(BIN)/python -m pytest -n 2 --dist worksteal \
		tests/training/test_layouts.py tests/models/test_t5.py tests/generation tests/checkpoint/test_resume.py \
		tests/checkpoint/test_releases.py tests/training/test_combinations.py tests/rehearsal/test_dry_run.py $(ARGS)

DRAWS ?= 300
test-combinations: .venv/dev-installed
	$(BIN)/python -m pytest -n 3 --dist worksteal tests/training/test_combinations.py --combinations $(DRAWS) $(ARGS)

fuzz: .venv/dev-installed
	$(BIN)/python -m tests.data.fuzz $(ARGS)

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

# The tests need megatron-core and trl as references, but only a part of what those require.
.venv/dev-installed: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps megatron-core==0.16.1 trl==1.20.0
	touch $@

.venv-tokenizers-1/installed: pyproject.toml setup.py $(wildcard csrc/*)
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet 'tokenizers>=1,<2' numpy sentencepiece orjson backports.zstd pyyaml tqdm pyarrow \
		hjson pytest hypothesis
	$(@D)/bin/pip install --quiet --no-deps --editable .
	touch $@
