PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test lab check integration soak bench gpu gpu-sim

demo: $(READY)  ## Run the quickstart notebook in a real kernel, and show its output
	$(BIN)/python -m tests.support.notebooks notebooks/quickstart.ipynb

test: $(READY)  ## Compiles first: where Python writes no bytecode, each process would do it again
	$(BIN)/python -m compileall -q nbaccel
	$(BIN)/pytest -n 3 --dist loadgroup $(ARGS)

lab: $(READY)
	$(BIN)/jupyter lab notebooks

check: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

integration: $(VENV)/.integration  ## Needs Chromium, SLURM, OpenSSH and micromamba: see .ci/run
	.ci/xla-env
	PIP=$(BIN)/pip .ci/sagemaker-env
	$(BIN)/pytest -n 2 --dist loadgroup -m integration $(ARGS)
	NBACCEL_TEST_KERNEL_PYTHON=$(CURDIR)/.venv-xla/bin/python \
		$(BIN)/pytest -n 2 --dist loadgroup tests/magics tests/display -m 'not integration'

soak: $(READY)
	NBACCEL_SOAK_ROUNDS=500 $(BIN)/pytest -s -m integration --timeout 3600 \
		tests/faults/test_soak.py tests/background/test_soak.py

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

gpu:  ## Uses the Python that it finds. WHEELS names a folder of wheels for what that lacks.
	extra=$$(mktemp -d) && trap 'rm -rf "$$extra"' EXIT && \
	$(if $(WHEELS),$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile \
		--target "$$extra/site-packages" $(WHEELS)/*.whl &&) \
	PYTHONPATH="$(CURDIR):$$extra/site-packages$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(PYTHON) -m tests.gpu $(ARGS)

gpu-sim:  ## Needs g++ and 7 GB: see tests/gpu/simulator
	tests/gpu/simulator/setup
	tests/gpu/simulator/run -n 4 python -m pytest tests/gpu $(ARGS)

$(READY): pyproject.toml requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet '$(TORCH)' -r requirements-dev.txt --editable .
	touch $@

$(VENV)/.integration $(VENV)/.bench: $(VENV)/.%: requirements-%.txt $(READY)
	$(BIN)/pip install --quiet '$(TORCH)' -r $<
	touch $@
