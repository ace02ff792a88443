PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=

BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses=3 --dist=loadfile --no-loadscope-reorder
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/bin:$(CURDIR)/.tools/usr/bin:$(PATH)
# Few of the test tools' modules are ever imported, so those are compiled on first use, and kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-extended simulate lint stubs

serve: .venv/runtime.stamp
	$(BIN)/kvferry serve $(MODEL) $(ARGS)

test: .venv/dev.stamp
	$(PYTEST) -m 'not (extended or cuda or neuron)' $(ARGS)

test-extended: .venv/dev.stamp
	$(PYTEST) -m 'extended and not (cuda or neuron)' $(ARGS)

simulate: .venv/dev.stamp
	@$(BIN)/python -m tests.simulation $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

stubs: .venv/dev.stamp
	scripts/generate-stubs client

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"kvferry needs Python 3.11 or later: run make with PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/runtime.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing kvferry into .venv, which takes a minute or two"
	$(INSTALL) --editable .
	touch $@

.venv/dev.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing kvferry and its test tools into .venv, which takes a minute or two"
	$(INSTALL) --no-compile --editable '.[dev]'
	touch $@ .venv/runtime.stamp
