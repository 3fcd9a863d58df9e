PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
TORCH_READY := .venv-torch/.ready

export ECOSCHED_OFFLINE := 1

.PHONY: test test-slow lint demo tables benchmark

test: $(READY)
	$(BIN)/pytest -q -n 3 -m "not frameworks and not packaging"

test-slow: $(READY) $(TORCH_READY)
	$(BIN)/pytest -q -m "frameworks or packaging"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(READY)
	@PATH="$(CURDIR)/$(BIN):$$PATH" sh examples/demo.sh

DATA ?= ../shared/data

tables: $(READY)
	$(BIN)/python scripts/build_tables.py $(DATA)

benchmark: $(READY)
	$(BIN)/python benchmarks/estimates.py $(DATA)

$(READY): pyproject.toml
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# A user's environment: training frameworks and a data set, and no ecosched.
$(TORCH_READY): tests/frameworks.txt
	$(PYTHON) -m venv .venv-torch
	.venv-torch/bin/pip install --quiet --requirement tests/frameworks.txt
	touch $@
