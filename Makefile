PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-python test-real test-cluster lint bench docs

install: .venv/installed

.venv/installed: pyproject.toml setup.py $(wildcard $(foreach package,http policies protocol relay telemetry,fastlb/$(package)/*.py))
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/fastlb-up --demo

test: install
	$(BIN)/pytest -q

test-python: install
	FASTLB_COMPILED=0 $(BIN)/pytest -q

test-real: install
	$(BIN)/python -m tests.real

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(BIN)/python -m perf.bench

test-cluster: install
	tests/cluster/run

docs: install
	$(BIN)/python docs/make_options.py > docs/options.md
