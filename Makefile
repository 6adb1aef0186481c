PYTHON ?= python3
VENV ?= .venv
# Which torch to install, such as TORCH=torch==2.13.0.
TORCH ?= torch

.PHONY: demo test lint bench gpu-check

demo: $(VENV)/.installed
	$(VENV)/bin/python -m sdecast.train

# One thread a process: two test processes with spinning OpenMP threads would slow each other many times over.
test: $(VENV)/.installed
	OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest -q -n 2 --dist worksteal

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(VENV)/.installed
	$(VENV)/bin/pip install -q -e '.[peers]'
	$(VENV)/bin/python -m pytest benchmarks/ --benchmark-only

# Uses the torch that $(PYTHON) already has, and installs nothing. STAGES picks among tests, solver and weather.
gpu-check:
	PYTHONPATH=.:kernels:$$PYTHONPATH $(PYTHON) -m benchmarks.gpu_check $(STAGES)

$(VENV)/.installed: setup.py
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q '$(TORCH)'
	$(VENV)/bin/pip install -q -e '.[test]'
	touch $@
