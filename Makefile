# Each target installs its dependencies into .venv. The only prerequisite is the Python version in
# .python-version.

PYTHON_VERSION := $(shell read version < .python-version; echo $$version)
PYTHON ?= $(shell command -v python$(PYTHON_VERSION))
BIN = .venv/bin
PIP = $(BIN)/python -m pip --disable-pip-version-check
# numba's pinned release has no wheel for Intel Macs, so no constraints are applied there.
CONSTRAINT_OPTIONS = $(if $(findstring Darwin x86_64,$(shell uname -sm)),,--constraint constraints.txt)
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: help demo test test-unit test-slow lint format generate pin clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-10s %s\n", $$1, $$2 }' Makefile

demo: .venv/demo.installed ## Run Kafka, a worker and a simulated league
	@exec $(BIN)/stream-rater demo $(ARGS)

# The kernels are compiled first, or the first test that starts a worker could time out.
test: .venv/dev.installed ## Run the tests, including those that use a real broker
	$(BIN)/stream-rater compile
	$(BIN)/python -m pytest $(ARGS)

test-unit: .venv/dev.installed ## Run the unit tests, format tests and doctests, with no broker
	$(BIN)/python -m pytest --numprocesses auto --dist worksteal tests/unit tests/formats stream_rater $(ARGS)

test-slow: .venv/dev.installed ## Run the slow tests that `make test` excludes
	$(BIN)/stream-rater compile
	$(BIN)/python -m pytest -m slow $(ARGS)

lint: .venv/dev.installed ## Check the style, the types and the import contracts
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev.installed ## Format the code and sort its imports
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

generate: .venv/dev.installed ## Regenerate the schemas, dashboards, rules and reference pages
	for script in scripts/generate_*.py; do $(BIN)/python $$script || exit; done

pin: .venv/created ## Update constraints.txt from pyproject.toml (ARGS=--upgrade for the latest versions)
	$(PIP) install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --universal --python-version $(PYTHON_VERSION) \
		--no-header --no-annotate --quiet --output-file constraints.txt $(ARGS)

clean: ## Remove .venv
	rm -rf .venv

.venv/%.installed: .venv/created pyproject.toml constraints.txt
	@echo "Installing stream-rater[$*] into .venv"
	@$(PIP) install --quiet --prefer-binary $(CONSTRAINT_OPTIONS) --editable '.[$*]'
	@touch $@

.venv/created:
	@$(or $(PYTHON),$(error Python $(PYTHON_VERSION) is required. Install it, or set PYTHON to its path)) -m venv .venv
	@touch $@
