PYTHON ?= python3
BIN := .venv/bin
WIDGET := earlyfill/api/static/earlyfill.js
# What `earlyfill run` asks of the system. Following its imports would check torch twice more.
PORTABLE := --follow-imports=skip --cache-dir=.mypy_cache/portable --allow-subclassing-any \
  --allow-untyped-decorators --no-warn-return-any --no-warn-unused-ignores \
  earlyfill/launcher earlyfill/cli/run.py earlyfill/private_files.py earlyfill/listening.py

.PHONY: benchmarks demo dist install lint protocol test test-frontend test-install test-python

demo: install
	$(BIN)/earlyfill demo

install: $(WIDGET)

# Installing the package also installs the frontend's tools, through hatch_build.py.
.venv/installed: pyproject.toml constraints.txt frontend/package-lock.json
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
	  || { echo 'earlyfill needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12'; exit 1; }
	@command -v npm >/dev/null || { echo "Building the widget needs Node.js 20 or later, with npm."; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

$(WIDGET): .venv/installed frontend/build.js $(shell find frontend/src frontend/pages -type f)
	npm --prefix frontend run --silent build

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	for platform in darwin win32; do $(BIN)/mypy --platform $$platform $(PORTABLE) || exit; done
	$(BIN)/lint-imports --no-logo
	npm --prefix frontend run --silent lint

test: lint test-frontend test-python

test-frontend: install
	npm --prefix frontend test --silent

test-python: install
	$(BIN)/pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder

# ONLY=slim or ONLY=full tests one distribution.
test-install: install
	$(BIN)/pytest --numprocesses 2 -m install tests/test_install.py -k '$(ONLY)'

# After a change to earlyfill/protocol.py. A test fails until this has been run.
protocol: .venv/installed
	$(BIN)/python frontend/generate_protocol.py > frontend/src/client/messages.ts

dist: install
	$(BIN)/python -m build
	$(BIN)/python -m build --wheel --outdir dist slim

benchmarks: install
	$(BIN)/python -m benchmarks $(if $(TRACES),--traces '$(TRACES)')
