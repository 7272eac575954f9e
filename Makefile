PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test lab check integration soak bench

demo: $(READY)  ## Run the quickstart notebook in a real kernel, and show its output
	$(BIN)/python -m tests.support.notebooks notebooks/quickstart.ipynb

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lab: $(READY)
	$(BIN)/jupyter lab notebooks

check: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

integration: $(VENV)/.integration  ## Needs Chromium, SLURM and micromamba: see .ci/run
	.ci/xla-env
	$(BIN)/pytest -n 2 --dist loadfile -m integration $(ARGS)
	NBACCEL_TEST_KERNEL_PYTHON=$(CURDIR)/.venv-xla/bin/python \
		$(BIN)/pytest -n 2 --dist loadfile tests/magics tests/display -m 'not integration'

soak: $(READY)
	NBACCEL_SOAK_ROUNDS=500 $(BIN)/pytest -s -m integration --timeout 3600 tests/faults/test_soak.py

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

$(READY): pyproject.toml requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet '$(TORCH)' -r requirements-dev.txt --editable .
	touch $@

$(VENV)/.integration $(VENV)/.bench: $(VENV)/.%: requirements-%.txt $(READY)
	$(BIN)/pip install --quiet '$(TORCH)' -r $<
	touch $@
