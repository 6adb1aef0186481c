PYTHON ?= python3
VENV ?= .venv
# Which torch to install, such as TORCH=torch==2.15.0.
TORCH ?= torch
INSTALL ?= $(VENV)/bin/pip install -q --no-compile
# Which tests to run, such as TESTS=tests/matching.
TESTS ?=

# The oldest torch that is supported brings Triton 3.6, which hides less of a kernel's faults than the newest.
# Neither has a build for Python 3.15, and Triton 3.6's interpreter fails with NumPy 2.4.
OLDEST = PYTHON=python3.14 VENV=.venv-oldest TORCH='torch==2.11.0 numpy==2.3.5'

# The install compiles no bytecode, since little of torch is ever imported. What is imported must be cached.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-oldest lint bench count gpu-count gpu-check

demo: $(VENV)/.installed
	$(VENV)/bin/python -m sdecast.train

# One thread a process: two test processes with spinning OpenMP threads would slow each other many times over.
test: $(VENV)/.installed
	OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest -q -n 2 --dist worksteal $(TESTS)

test-oldest:
	$(MAKE) test $(OLDEST)

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(VENV)/.installed
	$(INSTALL) -e '.[peers]'
	$(VENV)/bin/python -m pytest benchmarks/ --benchmark-only

count: $(VENV)/.installed
	$(VENV)/bin/python -m benchmarks.gpu_count $(KERNELS)

# Counts on both Tritons, and needs no GPU. KERNELS picks some by name.
gpu-count:
	$(MAKE) count $(OLDEST)
	$(MAKE) count

# Uses the torch that $(PYTHON) already has, and installs nothing. STAGES picks among those of docs/gpu.md.
gpu-check:
	PYTHONPATH=.:kernels:$$PYTHONPATH $(PYTHON) -m benchmarks.gpu_check $(STAGES)

$(VENV)/.installed: setup.py
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) $(TORCH) -e '.[test]'
	touch $@
