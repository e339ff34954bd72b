# Each target sets up what it needs in $(VENV), with the newest torch that the tests have passed on.
# To choose another:  make test VENV=.venv-2.11 TORCH=2.11
PYTHON ?= python3
VENV ?= .venv
TESTED := torch>=2.11,<2.17,!=2.12.*,!=2.13.*,!=2.15.*
# The interpreter of Triton 3.6, which comes with torch 2.11, needs an older NumPy.
VERSIONS := '$(if $(TORCH),torch==$(TORCH).*,$(TESTED))' $(if $(filter 2.11,$(TORCH)),'numpy<2.4') $(PINS)
BIN := $(abspath $(VENV))/bin
SOURCES := pyproject.toml setup.py $(wildcard csrc/* csrc/*/*)

.PHONY: demo test lint packaging bench gpu

demo: $(VENV)/installed
	$(BIN)/hjtorch demo

test: $(VENV)/with-test,integrations
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 16 --dist worksteal

lint: $(VENV)/with-test,integrations
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Builds a wheel from the sdist, and runs the demo from it outside the checkout.
packaging: $(VENV)/with-test,integrations
	set -e; folder=$$(mktemp -d); trap 'rm -r $$folder' EXIT; \
	HJTORCH_REQUIRE_CPP=1 $(BIN)/python -m build --outdir $$folder . > $$folder/log 2>&1 || { cat $$folder/log; exit 1; }; \
	cd $$folder; $(BIN)/pip install -q --no-deps --target site *.whl; \
	PYTHONPATH=site $(BIN)/python -c 'import hjtorch.kernels.plan as p; assert "site" in p.TABLE.parts and p.tiles()'; \
	PYTHONPATH=site $(BIN)/python -W 'error:hjtorch was installed without' -m hjtorch demo

bench: $(VENV)/with-bench
	$(BIN)/python -m bench.layers

# For options, such as a folder that holds MNIST:  make gpu ARGS="--data DIR"
gpu: $(VENV)/with-test,bench,bench-gpu
	$(BIN)/python -m bench.gpu $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install -q -e . $(VERSIONS)
	touch $@

$(VENV)/with-%: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install -q -e '.[$*]' $(VERSIONS)
	touch $@ $(VENV)/installed
