PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test quick lint

train: .venv/.train
	$(BIN)/python train.py $(ARGS)

test: .venv/.dev
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

quick: override ARGS += -m 'not slow'
quick: test

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.train: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e ".[onnx]"
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e ".[dev]"
	touch $@ .venv/.train
