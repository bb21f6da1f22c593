PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
# The one that this torch brings on a GPU.
TRITON ?= triton==3.7.1
STACKS ?= bitsandbytes==0.51.0 deepspeed==0.20.4 lomo-optim==0.1.1 opacus==1.6.0 peft==0.22.0 schedulefree==1.4.1 torchao==0.18.0
TRACKERS ?= alembic hydra-core==1.3.8 mlflow-skinny==3.19.0 tensorboardX==2.6.5 wandb==0.32.0
NEWEST ?= .venv-newest
OLDEST ?= .venv-oldest

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# The dev group brings its own build of TensorFlow.
EXTRAS = $(shell $(BIN)/python -c 'import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"].keys() - {"tensorflow"}, sep=",")')
BENCHMARKS := $(filter-out __init__ workloads _%,$(basename $(notdir $(wildcard benchmarks/*.py)))) faults instability
# Each dependency is used by some of these, and none trains for long.
CORE_TESTS := $(addprefix tests/,store query dashboard views api/test_dask.py \
	cli/test_program.py cli/test_show.py cli/test_export.py cli/test_report_command.py \
	floats/test_command.py system/test_gpus.py system/test_monitor.py stats/test_figures.py \
	record/test_recorder.py record/test_config_file.py record/torch/test_steps.py \
	record/torch/test_models.py)
# Only slow tests use a server or Dask.
SLOW_CORE_TESTS := $(addprefix tests/,store/filesystem/test_remote.py store/filesystem/test_credentials.py \
	store/snapshots/test_icechunk_s3.py api/test_dask.py) -m slow -k 'not (outage or dead_store)'

.PHONY: demo docs test test-tools test-newest test-oldest test-wheel lint format bench

demo: $(VENV)/.installed
	@$(BIN)/layerscope demo

# Many tests wait for a server or a timeout, so a third worker keeps two cores busy. With worksteal,
# neighbours run on one worker, and share its fixtures and child processes.
test: test-tools
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

test-tools: $(VENV)/.installed-dev $(addprefix .tools/,$(addsuffix /.installed,triton stacks trackers))

# The newest zarr and icechunk need a newer Python. There is no framework in that environment.
# The two longest stress tests are left to `make test`.
test-newest: $(VENV)/.installed-dev $(NEWEST)/.installed
	LAYERSCOPE_OTHER_PYTHON=$(abspath $(BIN))/python $(NEWEST)/bin/pytest tests/store/snapshots tests/store/versions \
		-k 'not (fifty_kills or racing and s3)' $(ARGS)

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/python -m pytest $(CORE_TESTS) tests/compare --ignore tests/compare/models \
		--ignore tests/dashboard/browser -m "not slow" $(ARGS)
	$(OLDEST)/bin/python -m pytest $(SLOW_CORE_TESTS) $(ARGS)

test-wheel:
	PYTHON=$(PYTHON) TORCH=$(TORCH) .ci/check-install

docs: $(VENV)/.installed-dev
	$(BIN)/mkdocs build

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

# tf_keras would bring a second build of TensorFlow.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) --editable ".[$(EXTRAS)]" --group dev
	$(INSTALL) --no-deps tf_keras
	@touch $@

# tests/support/child_tests.py says why these have folders of their own.
.tools/triton/.installed: pyproject.toml | $(VENV)/.installed
	rm -rf $(@D) && mkdir -p $(@D)
	$(INSTALL) --no-deps --no-compile --target $(@D) "$(TRITON); sys_platform == 'linux'"
	@touch $@

# The second line has what they need beyond the dev group.
.tools/stacks/.installed: pyproject.toml | $(VENV)/.installed
	rm -rf $(@D) && mkdir -p $(@D)
	[ "$$(uname)" != Linux ] || DS_BUILD_OPS=0 $(INSTALL) --no-deps --target $(@D) $(STACKS) \
		einops hjson ninja py-cpuinfo
	@touch $@

.tools/trackers/.installed: pyproject.toml | $(VENV)/.installed
	rm -rf $(@D) && mkdir -p $(@D)
	$(INSTALL) --no-compile --no-warn-conflicts --target $(@D) $(TRACKERS)
	@touch $@

$(NEWEST)/.installed: pyproject.toml
	test -x $(NEWEST)/bin/pip || "$$(.ci/find-python 3.13)" -m venv $(NEWEST)
	$(NEWEST)/bin/python -m pip install --quiet --disable-pip-version-check --upgrade \
		--editable ".[icechunk]" zarr icechunk hypothesis psutil pytest
	@touch $@

# conda-forge has a small CPU build of the oldest torch. Its optree needs a newer C++ library than
# other packages may have loaded, so pip replaces that.
$(OLDEST)/.installed: pyproject.toml
	rm -rf $(OLDEST)
	micromamba create --yes --quiet --prefix $(abspath $(OLDEST)) --channel conda-forge \
		python=3.11 pip "libblas=*=*openblas" $$(.ci/lowest-versions | grep -E '^(torch|numpy)=' | sed s/^torch/pytorch-cpu/)
	.ci/lowest-versions >$(OLDEST)/constraints.txt
	$(OLDEST)/bin/python -m pip install --quiet --force-reinstall --no-deps optree
	$(OLDEST)/bin/python -m pip install --quiet --constraint $(OLDEST)/constraints.txt \
		--editable ".[dask,gpu,icechunk,tensorboard]" hypothesis markdown-it-py pytest safetensors
	@touch $@
