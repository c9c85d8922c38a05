# Every target installs its dependencies. `make PYTHON=/path/to/python3.15 ...` selects the interpreter.
VENV ?= .venv
BIN := $(VENV)/bin
# The checkout's root must stay off sys.path, where kernels/ and models/ would shadow other packages.
export PYTHONSAFEPATH := 1
# Modules are compiled to bytecode on first import, which only helps if Python may cache the result.
unexport PYTHONDONTWRITEBYTECODE

UV := $(shell command -v uv 2>/dev/null)
ifeq ($(UV),)
# Compiling every module up front takes longer than compiling the few that are used.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
else
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --constraint constraints.txt
endif
PYTHON ?= python3.15
EXTRAS := dev,structures

.PHONY: quickstart install test test-slow test-h100 test-encoders lint format docs

quickstart: install
	$(BIN)/shardgraph train quickstart

install: $(VENV)/.installed

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m "slow and not h100"

# In a separate environment: with the CUDA compiler installed, JAX looks for a GPU at every start.
test-h100:
	$(MAKE) VENV=$(VENV)/h100 EXTRAS=dev,structures,compile-h100 $(VENV)/h100/.installed-dev
	$(VENV)/h100/bin/pytest --numprocesses=2 -m h100

# In a separate environment: it takes 5 GB, and the other tests must pass without it.
test-encoders:
	$(MAKE) VENV=$(VENV)/encoders EXTRAS=dev,encoders $(VENV)/encoders/.installed-dev
	$(VENV)/encoders/bin/pytest --numprocesses=2 --dist=loadfile -m encoders tests/encoders

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache

format: $(VENV)/.installed-dev
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

docs: $(VENV)/.installed-dev
	$(BIN)/python docs/make_settings.py > docs/settings.md
	$(BIN)/python docs/make_api.py > docs/api.md

$(BIN)/python:
ifeq ($(UV),)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null || { \
		echo "Shardgraph needs Python 3.15, and '$(PYTHON)' is missing or older."; \
		echo "Install Python 3.15 or uv, or name an interpreter: make PYTHON=/path/to/python3.15"; exit 2; } >&2
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 2; }
else
	@$(UV) venv --quiet --python $(PYTHON) $(VENV) || { \
		echo "Shardgraph needs Python 3.15, and uv could neither find nor fetch '$(PYTHON)'."; \
		echo "Install Python 3.15, or name an interpreter: make PYTHON=/path/to/python3.15"; exit 2; } >&2
endif

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Shardgraph into $(VENV)" >&2
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Shardgraph and its test tools into $(VENV)" >&2
	$(INSTALL) --editable '.[$(EXTRAS)]'
	@touch $@ $(VENV)/.installed
