PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint test-versions benchmark

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -q -n auto

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/astjit check examples/

# Needs Python 3.10 to 3.13, on PATH or in pyenv. For a part: make test-versions TOX='-e py313 -- tests/cli'
test-versions: $(BIN)/tox
	PATH="$$(printf %s: "$$(pyenv root 2>/dev/null)"/versions/3.1*/bin)$$PATH" $(BIN)/tox $(TOX)

benchmark: $(VENV)/.installed-dev
	$(BIN)/pip install -q torch
	$(BIN)/python benchmarks/report.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(BIN)/tox: | $(BIN)/python
	$(BIN)/pip install -q tox

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	$(BIN)/python -m compileall -q astjit
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install -q -e '.[dev]'
	$(BIN)/pip install -q -e '.[onnx]' || echo 'paddle2onnx has no build for this Python, so its test is skipped'
	touch $@
