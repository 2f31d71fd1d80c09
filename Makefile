PYTHON ?= python3
BIN := .venv/bin
WIDGET := earlyfill/server/static/earlyfill.js

.PHONY: demo install lint test

demo: install
	$(BIN)/earlyfill demo

install: $(WIDGET)

# Installing the package also installs the frontend's tools, through hatch_build.py.
.venv/installed: pyproject.toml constraints.txt frontend/package-lock.json
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

$(WIDGET): .venv/installed frontend/build.js $(shell find frontend/src frontend/pages -type f)
	npm --prefix frontend run --silent build

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	npm --prefix frontend run --silent lint

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile
