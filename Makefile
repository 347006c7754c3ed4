# Each target installs what it needs into .venv, and does so again only when setup.cfg changes.

PYTHON ?= python3
WORKERS ?= 2
ARGS ?=

VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1

SANITIZED := --no-pool -m "not gpu" $(foreach name,passes paths scales shortcuts tables count float64,tests/fields/cuda/test_$(name).py)
SANITIZED += $(foreach name,cameras samples compositing,tests/render/test_$(name).py)
SANITIZED += $(foreach name,grids pdf volrend,tests/nerfacc/test_$(name).py)
SANITIZED += tests/training/optimizers/test_quasi_newton.py::test_the_kernels_match_numpy_on_rows_longer_than_a_block
SANITIZED += tests/geometry/test_extract_mesh.py tests/fields/test_fading.py

# cuda12 or cuda13, or nothing without a driver that we can use. Recipes expand it once the package is installed.
CUDA = $(shell $(BIN)/python -c 'from cupynn.runtime.driver import driver; \
	major = driver().version; print(f"cuda{min(major, 13)}" if major >= 12 else "")')

.PHONY: demo test lint sanitize bench notebooks

demo: $(VENV)/.cupy
	$(BIN)/cupynn fit sdf --out out/demo $(ARGS)

test: $(VENV)/.test
	$(ONE_THREAD) $(BIN)/python -m pytest -n $(WORKERS) $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

sanitize: $(VENV)/.test
	@test -n "$(CUDA)" || { echo "make sanitize needs an NVIDIA GPU" >&2; exit 1; }
	@command -v compute-sanitizer >/dev/null || { echo "make sanitize needs compute-sanitizer, from the CUDA Toolkit, on PATH" >&2; exit 1; }
	for tool in memcheck racecheck initcheck; do \
		compute-sanitizer --tool $$tool --error-exitcode 1 $(BIN)/python -m pytest $(SANITIZED) $(ARGS) || exit; \
	done

bench: $(VENV)/.cupy
	$(BIN)/python -m benchmarks $(ARGS)

notebooks: $(VENV)/.test
	$(BIN)/python notebooks/execute.py $(ARGS)

$(VENV)/.package: setup.cfg pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) .
	@touch $@

$(VENV)/.cupy: $(VENV)/.package
	$(if $(CUDA),$(INSTALL) ".[$(CUDA)]")
	@touch $@

# Without a GPU, the tests still compile every kernel: with NVRTC to check it, and with g++ to run it.
$(VENV)/.test: $(VENV)/.package
	@command -v g++ >/dev/null || { echo "the tests need g++; on Debian or Ubuntu, run: apt-get install g++" >&2; exit 1; }
	$(INSTALL) ".[test,$(or $(CUDA),nvrtc)]"
	@touch $@

# mypy checks our calls against the types of the libraries that the tests install.
$(VENV)/.lint: $(VENV)/.test
	$(INSTALL) ".[lint]"
	@touch $@
