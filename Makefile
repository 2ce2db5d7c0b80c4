PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PACKAGES := blocks cli codegen examples firmware_templates pipeline runtime train

.PHONY: demo test lint

demo: $(INSTALLED)
	$(BIN)/trimtab demo -o build/demo

test: $(INSTALLED)
	$(BIN)/pytest -n 2

# mypy needs the dotted layout that the packages install under.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/types/trimtab
	for package in $(PACKAGES); do ln -sfn ../../../$$package build/types/trimtab/$$package; done
	cd build/types && ../../$(BIN)/mypy --config-file ../../pyproject.toml -p trimtab

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
