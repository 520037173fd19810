PYTHON ?= python3
BIN := .venv/bin
HOT_PATH := $(shell $(PYTHON) -c 'import runpy; print(*runpy.run_path("fastlb/compiled.py")["SOURCES"])')
HOT_TESTS := $(wildcard $(addprefix tests/,$(sort $(notdir $(patsubst %/,%,$(dir $(HOT_PATH)))))))

.PHONY: dependencies install programs demo test test-tools test-python test-simulation test-real test-cluster lint bench docs

dependencies: .venv/dependencies

install: .venv/installed

programs: .venv/programs/installed

.venv/dependencies: pyproject.toml
	$(PYTHON) -m venv .venv
	FASTLB_COMPILED=0 $(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv/installed: .venv/dependencies setup.py fastlb/compiled.py $(HOT_PATH)
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

# Without micromamba, the tests look for these programs on PATH, and skip what they cannot run.
.venv/programs/installed: tests/programs.txt
ifneq ($(shell command -v micromamba),)
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --override-channels --channel conda-forge --file $<
	touch $@
endif

# A demo needs neither the dev extra nor the compile. An isolated build would fetch the compiler all the same.
.venv/demo: pyproject.toml
	@echo "The first demo downloads these, which takes a few minutes:"
	@echo "  fastlb's dependencies, into .venv (50 MB)"
	@echo "  torch and SGLang for the CPU, into ~/.cache/fastlb (1.5 GB, or 4 GB more if pip finds only torch's CUDA build)"
	@echo "  a small model, into ~/.cache/huggingface (260 MB)"
	$(PYTHON) -m venv .venv
	$(BIN)/pip install 'setuptools>=70.1'
	FASTLB_COMPILED=0 $(BIN)/pip install --no-build-isolation --editable .
	touch $@

demo: .venv/demo
	FASTLB_COMPILED=0 $(BIN)/fastlb-up --demo

# Most tests wait more than they compute, so three processes share each core.
PYTEST := $(BIN)/pytest -q --numprocesses=$(shell $(PYTHON) -c 'import os; print(min(3 * len(os.sched_getaffinity(0)), 16))') --dist=worksteal
TOOL_TESTS := tests/deploy tests/engine_launch tests/perf tests/test_compiled.py

test: install programs
	$(PYTEST) $(addprefix --ignore=,$(TOOL_TESTS))

# These test what is around the router: the chart, the launcher, the load tests and the build.
test-tools: install programs
	$(BIN)/pytest -q $(TOOL_TESTS)

# Only the packages that have compiled modules run differently without them. `make test` runs all cases of each test.
test-python: dependencies
	FASTLB_COMPILED=0 $(BIN)/pytest -q -p tests.first_cases $(HOT_TESTS) tests/test_chaos.py

# The last seeds each reach a rare case that the first 300 miss.
SEEDS ?= 0:300 101456 101831 101985 200254 200962 300146 300170 301573 310821 401274
test-simulation: dependencies
	$(BIN)/python -m tests.simulation $(SEEDS)

test-real: install programs
	$(BIN)/python -m tests.real

lint: dependencies
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: install
	$(BIN)/python -m perf.bench

test-cluster: install programs
	$(BIN)/pytest -q tests/cluster

docs: install programs
	$(BIN)/python docs/make_options.py > docs/options.md
	$(BIN)/python docs/make_states.py
	.venv/programs/bin/helm template fastlb deploy/chart --set image=registry.example/fastlb:0.3.0 > docs/examples/kubernetes.yaml
