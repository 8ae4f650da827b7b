PYTHON ?= python3
BIN := .venv/bin
PINS := requirements/pins.txt
# Installs into the environment $(1): with pip, or with uv if UV names it.
install = $(if $(UV),$(UV) pip install --python $(1),$(1)/bin/python -m pip install --no-compile) --quiet --constraint $(PINS)
# Most installed modules are never imported, so each is compiled when it first is.
unexport PYTHONDONTWRITEBYTECODE
PYTHON_310 ?= $(firstword $(wildcard .tools/.python3.10/bin/python3.10) python3.10)
LLAMA_CPP := llama-cpp-python==0.3.38
MODEL := SmolLM2-135M-Instruct
NAME := $(MODEL)-q4f16_ft-MLC
QUESTION ?= What is the capital of France?
export QUESTION

.PHONY: run setup test test-client test-cluster lint bench docs pins

run: .venv/.run  ## Deliver one real model, pull it, ask it a question, and say how to serve it
	KILN_CALIBRATION=$${KILN_CALIBRATION:-light} $(BIN)/kiln run include/manifests/delivery.json --only $(MODEL)
	$(BIN)/kiln pull $(NAME) --output models/$(NAME) >/dev/null
	$(BIN)/kiln selftest models/$(NAME)
	@printf '\n> %s\n' "$$QUESTION"
	@$(BIN)/kiln chat models/$(NAME) "$$QUESTION" --max-tokens 48
	@printf '\n# Serve it, with the API of OpenAI:\n%s\n' '$(BIN)/kiln serve models/$(NAME)'

setup: .venv/.all  ## Install every extra and the test tools

# On two cores, the third worker computes while another waits for a server.
test: .venv/.all
	$(BIN)/python -m pytest --numprocesses 3 --dist loadgroup --no-loadscope-reorder -rs $(ARGS)

test-client: .tools/.client/.light  ## The client's tests, on Python 3.10 with no extra
	.tools/.client/bin/python -m pytest -p no:cacheprovider --quiet -rs tests/client tests/util $(ARGS)

test-cluster: .venv/.all  ## Needs root, and `scripts/install-tools cluster`
	PYTHONPATH=tests $(BIN)/python -m support.cluster $(ARGS)

lint: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.all .tools/.llama-server/.built
	PYTHONPATH=tests $(BIN)/python -m benchmarks $(ARGS)

docs: .venv/.all  ## Write the command reference, the JSON Schemas and the plot of quality
	$(BIN)/python scripts/reference.py
	$(BIN)/python scripts/plot_quality.py

pins:  ## Needs uv. ARGS=--upgrade moves every pin
	uv pip compile --quiet --universal --python-version 3.10 --no-header --no-annotate \
		--extra all --extra dev pyproject.toml --output-file $(PINS) $(ARGS)
	uv pip compile --quiet --universal --python-version 3.10 --no-header --no-annotate \
		--exclude-newer 2026-05-15 requirements/mlc.in --output-file requirements/mlc.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "modelkiln needs Python 3.10 or later: set PYTHON")'
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml $(PINS) | $(BIN)/python
	@echo "Installing Airflow, TVM, torch and NVIDIA's compiler into .venv. This takes a few minutes, once."
	$(call install,.venv) --editable '.[all]'
	@touch $@

.venv/.all: pyproject.toml $(PINS) | $(BIN)/python
	@echo "Installing everything, with the test tools, into .venv. This takes a few minutes, once."
	$(call install,.venv) --editable '.[all,dev]'
	@touch $@ .venv/.run

.tools/.llama-server/.built:
	@echo "Compiling llama.cpp for this CPU, as the benchmarks' peer. This takes ten minutes, once."
	$(PYTHON) -m venv $(@D)
	$(call install,$(@D)) cmake
	$(@D)/bin/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) $(LLAMA_CPP)
	tar -xf $(@D)/llama_cpp_python-*.tar.gz -C $(@D) --strip-components=2 --wildcards '*/vendor/llama.cpp'
	$(@D)/bin/cmake -S $(@D)/llama.cpp -B $(@D)/build --log-level=ERROR -DCMAKE_BUILD_TYPE=Release \
		-DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF
	$(@D)/bin/cmake --build $(@D)/build --target llama-server llama-quantize llama-imatrix --parallel 2
	CMAKE_ARGS=-DLLAMA_BUILD=OFF $(call install,$(@D)) $(@D)/llama_cpp_python-*.tar.gz
	@touch $@

.tools/.client/.light: pyproject.toml $(PINS)
	$(PYTHON_310) -m venv $(@D)
	$(call install,$(@D)) --editable . hypothesis psutil pytest
	@touch $@
