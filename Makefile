PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo docs lint test test-cuda test-slow test-floors test-gpu benchmark

demo: .venv/installed
	$(BIN)/feedline demo

docs: .venv/installed
	$(BIN)/mkdocs build --strict

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: .venv/installed
	$(MAKE) -j 2 docs lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal
	$(MAKE) test-cuda

test-cuda: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/python tests/standin -m pytest -n 2 --dist worksteal -m "cuda and not slow"

test-slow: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -m "slow and not cuda"
	OMP_NUM_THREADS=1 $(BIN)/python tests/standin -m pytest -n 2 --dist worksteal -m "slow and cuda"
	OMP_NUM_THREADS=1 FEEDLINE_MUTATIONS=1000 $(BIN)/pytest -n 2 --dist worksteal -m "" tests/faults/test_mutations.py::test_damaged_files
	$(MAKE) test-floors

test-floors: .venv-floors/installed
	OMP_NUM_THREADS=1 .venv-floors/bin/pytest -n 2 --dist worksteal

test-gpu: .venv/installed
	$(BIN)/python -c "import torch; torch.zeros(1).cuda()"
	$(BIN)/pytest -m cuda
	$(BIN)/python -m benchmarks gpu training

benchmark: .venv/installed
	$(BIN)/python -m benchmarks

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[dev]"
	touch $@

.venv-floors/installed: pyproject.toml
	$(PYTHON) -m venv .venv-floors
	$(PYTHON) tests/floors.py > .venv-floors/floors.txt
	.venv-floors/bin/pip install -c .venv-floors/floors.txt -e ".[dev]"
	touch $@
