PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# Python compiles the modules that are used, once. pip would compile all, which takes minutes.
unexport PYTHONDONTWRITEBYTECODE
PIP_INSTALL := $(BIN)/pip install --quiet --no-compile
# What installs the rest, once pip has found torch. CI names uv.
INSTALL := $(PIP_INSTALL)
# JupyterLab brings this optional checker of addresses. It adds 1.5 s to each import of nbformat.
UNINSTALL := $(BIN)/pip uninstall --quiet --quiet --yes rfc3987-syntax
# Many tests wait for a timeout, so two cores keep four workers busy.
PYTEST := $(BIN)/pytest -n 4 --dist loadgroup --no-loadscope-reorder

.PHONY: demo test lab check integration colab environments soak bench gpu gpu-sim

demo: $(READY)  ## Run the quickstart notebook in a real kernel, and show its output
	$(BIN)/python -m tests.support.notebooks notebooks/quickstart.ipynb

test: $(READY)
	$(PYTEST) $(ARGS)

lab: $(READY)
	$(BIN)/jupyter lab notebooks

check: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

integration: environments  ## Needs Chromium, SLURM, OpenSSH and micromamba: see .ci/run
	$(PYTEST) -m integration $(ARGS)

colab: environments  ## The magics and their output, in kernels with Colab's Jupyter libraries
	NBACCEL_TEST_KERNEL_PYTHON=$(CURDIR)/.venv-xla/bin/python \
		$(BIN)/pytest tests/magics tests/display -m 'kernel and not integration' $(ARGS)

environments: $(VENV)/.integration
	.ci/xla-env
	PIP=$(BIN)/pip .ci/sagemaker-env

soak: $(READY)
	NBACCEL_SOAK_ROUNDS=500 $(BIN)/pytest -s -m integration --timeout 3600 \
		tests/faults/test_soak.py tests/background/test_soak.py

bench: $(VENV)/.bench  ## Compiles first, so that no first import is timed with its compilation
	$(BIN)/python -m compileall -qq -j0 nbaccel $(VENV)/lib || true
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

$(READY): pyproject.toml requirements-dev.txt tests/support/collect_less.p*
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) '$(TORCH)'
	$(INSTALL) '$(TORCH)' -r requirements-dev.txt --editable .
	$(UNINSTALL)
	cp tests/support/collect_less.p* "$$($(BIN)/python -c 'import site; print(*site.getsitepackages())')"
	touch $@

$(VENV)/.integration $(VENV)/.bench: $(VENV)/.%: requirements-%.txt $(READY)
	$(INSTALL) '$(TORCH)' -r $<
	$(UNINSTALL)
	touch $@
