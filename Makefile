PYTHON ?= python3
BIN := .venv/bin
PINS := requirements/pins.txt
INSTALL := $(BIN)/python -m pip install --quiet --constraint $(PINS)
MODEL := SmolLM2-135M-Instruct
NAME := $(MODEL)-q4f16_ft-MLC
QUESTION ?= What is the capital of France?
export QUESTION

.PHONY: run setup test test-cluster lint bench docs pins

run: .venv/.run  ## Deliver one real model, pull it, and ask it a question
	$(BIN)/kiln run include/manifests/delivery.json --only $(MODEL)
	$(BIN)/kiln pull $(NAME) --output models/$(NAME)
	@printf '\n> %s\n' "$$QUESTION"
	@$(BIN)/kiln chat models/$(NAME) "$$QUESTION" --max-tokens 48

setup: .venv/.all  ## Install every extra and the test tools

test: .venv/.all
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup -rs $(ARGS)

test-cluster: .venv/.all  ## Needs root, and the programs of scripts/install-tools
	PYTHONPATH=tests $(BIN)/python -m support.cluster $(ARGS)

lint: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.all
	PYTHONPATH=tests $(BIN)/python -m benchmarks $(ARGS)

docs: .venv/.all  ## Write the command reference and the JSON Schemas
	$(BIN)/python scripts/reference.py

pins:  ## Needs uv. ARGS=--upgrade moves every pin
	uv pip compile --quiet --universal --python-version 3.10 --no-header --no-annotate \
		--extra all --extra dev pyproject.toml --output-file $(PINS) $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "modelkiln needs Python 3.10 or later: set PYTHON")'
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml $(PINS) | $(BIN)/python
	@echo "Installing Airflow, TVM and NVIDIA's compiler into .venv. This takes a few minutes, once."
	$(INSTALL) --editable '.[airflow,build]'
	@touch $@

.venv/.all: pyproject.toml $(PINS) | $(BIN)/python
	@echo "Installing everything, torch included, into .venv. This takes a few minutes, once."
	$(INSTALL) --editable '.[all,dev]'
	@touch $@ .venv/.run
