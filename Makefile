# Each target installs what it needs into a virtual environment, at the versions in locks/.
PYTHON ?= python3
VENV ?= .venv
LOCK ?= locks/default.txt
BIN = $(VENV)/bin
# Most of a test's time goes to compiling, which is quicker without LLVM's optimisations.
UNOPTIMISED = XLA_FLAGS=--xla_backend_optimization_level=0

.PHONY: example test quick slow future loaders lint docs benchmarks device install install-loaders lock

example: install
	$(BIN)/python examples/digits.py

test: install
	$(UNOPTIMISED) $(BIN)/python -m pytest -q -n auto --dist worksteal -m "not slow" $(TESTS)

quick:
	FUNCNETS_EXAMPLES=3 $(MAKE) test

slow: install
	$(BIN)/python -m pytest -q -n auto -m slow

future:
	JAX_REMAT3=1 JAX_CUSTOM_JVP3=1 $(MAKE) quick TESTS="tests/tracing tests/testing \
		tests/loops/test_jax_tools.py tests/nn/test_attention.py tests/train/test_sparse_training.py"

# PyPI's PyTorch for Linux brings CUDA. For the CPU build, set PIP_EXTRA_INDEX_URL as pytorch.org says.
install-loaders:
	$(MAKE) install VENV=.venv-loaders LOCK=locks/loaders.txt
	.venv-loaders/bin/python -m pip install --quiet --constraint locks/loaders.txt torch==2.16.0 torchdata==0.11.0

loaders: install-loaders
	.venv-loaders/bin/python -m pytest -q tests/loaders/test_loaders.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

docs: install
	$(BIN)/mkdocs build --strict

benchmarks: install install-loaders
	$(BIN)/python -m benchmarks $(ROWS)

# It installs nothing: PYTHON must have JAX for the device, and the packages that docs/testing.md lists.
device:
	$(PYTHON) -m benchmarks.device

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml $(LOCK)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --requirement $(LOCK) --editable .
	touch $@

# Needs uv.
COMPILE = uv pip compile --quiet --universal --no-header --no-annotate --upgrade --python-version 3.14 pyproject.toml
lock:
	$(COMPILE) --extra examples --extra flax --group dev --group docs --group benchmarks --output-file locks/default.txt
	$(COMPILE) --group loaders --output-file locks/loaders.txt
