# Each target does its own set-up, in .venv. It needs Python 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test kernels lint bench reference

demo: .venv/.demo
	$(BIN)/ps-trainer demo

test: .venv/.test
	$(MAKE) --no-print-directory --jobs 2 kernels lint
	$(BIN)/pytest -n 3 --dist worksteal

# Fills Numba's cache, or else each process of the tests would compile the same kernels at the same time.
kernels: .venv/.test
	$(BIN)/python -c 'import tests.jobs.preload'

lint: .venv/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python benchmarks/run.py

reference: .venv/.test
	$(BIN)/python docs/reference.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.demo .venv/.test .venv/.bench: .venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv. The first time, this takes a few minutes."
	$(INSTALL) --editable '.[$*]'
	@touch $@
