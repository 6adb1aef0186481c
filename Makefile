PYTHON ?= python3
VENV ?= .venv
# Which torch to install, such as TORCH=torch==2.13.0.
TORCH ?= torch

# The oldest Triton that is supported goes in a folder of its own. It hides less of a kernel's faults than the newest.
export OLDEST_TRITON ?= $(abspath $(VENV))/oldest-triton

.PHONY: demo test lint bench gpu-count gpu-check

demo: $(VENV)/.installed
	$(VENV)/bin/python -m sdecast.train

# One thread a process: two test processes with spinning OpenMP threads would slow each other many times over.
test: $(VENV)/.installed $(OLDEST_TRITON)
	OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest -q -n 2 --dist worksteal

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(VENV)/.installed
	$(VENV)/bin/pip install -q -e '.[peers]'
	$(VENV)/bin/python -m pytest benchmarks/ --benchmark-only

# Needs no GPU. KERNELS picks some by name.
gpu-count: $(VENV)/.installed $(OLDEST_TRITON)
	PYTHONPATH=$(OLDEST_TRITON) $(VENV)/bin/python -m benchmarks.gpu_count $(KERNELS)
	$(VENV)/bin/python -m benchmarks.gpu_count $(KERNELS)

# Uses the torch that $(PYTHON) already has, and installs nothing. STAGES picks among those of docs/gpu.md.
gpu-check:
	PYTHONPATH=.:kernels:$$PYTHONPATH $(PYTHON) -m benchmarks.gpu_check $(STAGES)

$(VENV)/.installed: setup.py
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q --no-compile '$(TORCH)'
	$(VENV)/bin/pip install -q --no-compile -e '.[test]'
	touch $@

$(OLDEST_TRITON): | $(VENV)/.installed
	$(VENV)/bin/pip install -q --no-compile --no-deps --target $@ 'triton==3.6.*; sys_platform == "linux"'
