PYTHON ?= python3
BIN := .venv/bin

export PATH := $(PATH):$(CURDIR)/.venv/llama.cpp/bin

.PHONY: train test quick lint docs llama.cpp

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

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

# The tests of GGUF files run them in llama.cpp, and are skipped without it.
llama.cpp: .venv/llama.cpp/bin/llama-debug

.venv/llama.cpp/bin/llama-debug: | $(BIN)/python
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/llama.cpp --override-channels --channel conda-forge 'llama.cpp>=9222=cpu*'

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.train: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e ".[onnx]"
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e ".[dev]"
	touch $@ .venv/.train
