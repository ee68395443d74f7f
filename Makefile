PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
ARM ?= build/aarch64
ARM_TESTS ?= tests/targets/cpu

.PHONY: demo test lint test-versions test-aarch64 benchmark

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

# Runs the kernels, routines and threads on an emulated ARM CPU. Needs Debian's packages qemu-user and mmdebstrap.
# Two tests are left out, since the emulator starts no ARM process and passes on no advice about pages.
test-aarch64: $(ARM)/.installed
	PYTHONPATH=$(ARM)/packages qemu-aarch64 -cpu neoverse-n1 -L $(ARM) $(ARM)/usr/bin/python3.11 -m pytest -q $(ARM_TESTS) \
		-k 'not in_a_new_process and not asks_for_huge_pages'

benchmark: $(VENV)/.installed-dev
	$(BIN)/pip install -q torch
	$(BIN)/python benchmarks/report.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(BIN)/tox: | $(BIN)/python
	$(BIN)/pip install -q tox

$(ARM)/.installed: | $(BIN)/python
	rm -rf $(ARM) && mkdir -p $(ARM)
	mmdebstrap --quiet --variant=extract --arch=arm64 --include=python3.11,libstdc++6,libgomp1 bookworm $(ARM)
	$(BIN)/pip install -q --target $(ARM)/packages --python-version 3.11 --only-binary :all: \
		--platform manylinux2014_aarch64 --platform manylinux_2_28_aarch64 . hypothesis pytest scipy setuptools
	# LLVM reads the CPU's features from this file, and would be given the host's.
	mkdir -p $(ARM)/proc && echo 'Features : fp asimd atomics asimddp' > $(ARM)/proc/cpuinfo
	touch $@

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	$(BIN)/python -m compileall -q astjit
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install -q -e '.[dev]'
	$(BIN)/pip install -q -e '.[onnx]' || echo 'paddle2onnx has no build for this Python, so its test is skipped'
	touch $@
