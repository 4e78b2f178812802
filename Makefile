PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
INSTALLED := .venv/installed
DEV_TOOLS := .venv/installed-dev
# Tests often wait for a server or a child process, so three workers suit even two cores.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

.PHONY: run test test-slow test-all lint docs install

run: $(INSTALLED)
	@$(BIN)/screener demo

test: $(DEV_TOOLS)
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: $(DEV_TOOLS)
	$(PYTEST) -m slow $(ARGS)

test-all: test test-slow

lint: $(DEV_TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(INSTALLED)
	$(BIN)/python docs/generate.py

install: $(DEV_TOOLS)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	$(PIP) --editable .
	$(BIN)/python -m compileall -q screener
	touch $@

$(DEV_TOOLS): $(INSTALLED)
	$(PIP) --editable '.[dev]'
	touch $@
