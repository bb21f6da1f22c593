PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
NEWEST ?= .venv-newest

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# The dev group brings its own build of TensorFlow.
EXTRAS = $(shell $(BIN)/python -c 'import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"].keys() - {"tensorflow"}, sep=",")')
BENCHMARKS := $(filter-out __init__ workloads _%,$(basename $(notdir $(wildcard benchmarks/*.py)))) faults

.PHONY: demo test test-newest test-wheel lint format bench

demo: $(VENV)/.installed
	@$(BIN)/layerscope demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 $(ARGS)

# The newest zarr and icechunk need a newer Python. There is no framework in that environment.
test-newest: $(VENV)/.installed-dev $(NEWEST)/.installed
	LAYERSCOPE_OTHER_PYTHON=$(abspath $(BIN))/python $(NEWEST)/bin/pytest tests/tensors tests/versions $(ARGS)

test-wheel:
	PYTHON=$(PYTHON) TORCH=$(TORCH) .ci/check-install

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# One missed target should not hide the other figures.
bench: $(VENV)/.installed-dev
	@status=0; for name in $(sort $(BENCHMARKS)); do \
		echo "== $$name"; $(BIN)/python -m benchmarks.$$name || status=1; \
	done; exit $$status

# The pinned torch goes in first, so that the package's wide range never picks another build.
$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or \
		sys.exit("layerscope needs Python 3.11 or newer. Try: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) "pip>=25.1"
	$(INSTALL) "$(TORCH)"
	$(INSTALL) --editable ".[torch]"
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) --editable ".[$(EXTRAS)]" --group dev
	@touch $@

$(NEWEST)/.installed: pyproject.toml
	test -x $(NEWEST)/bin/pip || "$$(.ci/find-python 3.13)" -m venv $(NEWEST)
	$(NEWEST)/bin/python -m pip install --quiet --disable-pip-version-check --upgrade \
		--editable ".[icechunk]" zarr icechunk hypothesis psutil pytest
	@touch $@
