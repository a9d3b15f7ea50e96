PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= 2
MINUTES ?= 30
EXTRA ?= dev
PIP ?= $(BIN)/python -m pip

# Many tests start a new interpreter, which takes seconds longer without cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

PYTEST := $(BIN)/python -m pytest -q -rsfE -n $(WORKERS) --dist worksteal
TESTING := $(VENV)/.installed-dev $(VENV)/.tried-libtpu

.PHONY: run test test-all test-deep test-gpu-compile mutants lint docs pictures wheel-check benchmark

run: $(VENV)/.installed
	$(BIN)/zoo train mnist-tp

test: $(TESTING)
	$(PYTEST) $(or $(ARGS),--assert-splits)

test-all: $(TESTING)
	$(PYTEST) -m 'not deep' --assert-splits

test-deep: $(TESTING)
	$(PYTEST) -m deep
	$(BIN)/python -m tests.deep $(MINUTES) -n $(WORKERS) --dist worksteal $(ARGS)

test-gpu-compile: .venv-cuda/.installed-cuda
	ZOO_GPU_COMPILE=1 .venv-cuda/bin/python -m pytest -q -n $(WORKERS) tests/analysis/test_gpu.py

mutants: $(TESTING)
	$(BIN)/python -m tests.mutants $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.installed-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

pictures: $(VENV)/.installed
	$(BIN)/python docs/tools/axes.py
	$(BIN)/python docs/tools/outputs.py

wheel-check:
	bash .ci/wheel-check $(PYTHON)

benchmark: $(VENV)/.installed .venv-peers/.installed-peers
	$(BIN)/python -m benchmarks --peers .venv-peers/bin/python $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(PIP) install -q -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(PIP) install -q --no-compile -e ".[$(EXTRA)]"
	touch $@ $(VENV)/.installed

# libtpu exists only for Linux on x86-64, and a registry may refuse it. It is asked for once, for
# the JAX that is installed: otherwise the installer would try every older one.
$(VENV)/.tried-libtpu: $(VENV)/.installed-dev
	$(BIN)/python .ci/install-libtpu.py $(PIP)
	touch $@

.venv-peers/.installed-peers: benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install -q -r $<
	touch $@

# The CUDA plugin may need another JAX than the newest.
.venv-cuda/.installed-cuda: pyproject.toml
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/python -m pip install -q -e ".[cuda,test]"
	touch $@
