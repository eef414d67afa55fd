PYTHON ?= python3
VENV ?= .venv
# A requirement for torch, to choose its version or build.
TORCH ?= torch
EXTRAS ?= test,dev
ARGS ?=

BIN = $(VENV)/bin
INSTALLED = $(VENV)/.installed

.PHONY: run test lint sanitize

run: $(INSTALLED)
	$(BIN)/python -m cute_vsum
	$(BIN)/python -m cute_vsum.bench $(ARGS)

test: $(INSTALLED)
	$(BIN)/python -m pytest -n auto --maxprocesses 8 -rfEs $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

sanitize: $(INSTALLED)
	tests/gpu/sanitize $(BIN)/python

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install '$(TORCH)' --editable '.[$(EXTRAS)]'
	touch $@
