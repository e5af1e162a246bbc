PYTHON ?= python3
BIN := .venv/bin
# Many tests wait for processes and clocks, so three workers keep two cores busy.
TEST_WORKERS ?= 3
INSTALLED := .venv/installed
# The real clients and checkers that tests run.
NODE_PACKAGES := @ag-ui/client@1.0.5 ai@6.0.347 axe-core@4.10.3 \
	@modelcontextprotocol/conformance@0.1.16 @modelcontextprotocol/server-everything@2026.8.31

# Tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-heavy test-floors lint docs bench lock

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements.lock
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install --quiet uv; }
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --requirement requirements.lock --editable .
	$(BIN)/python -m compileall -q -x examples src
	touch $@

demo: install
	$(BIN)/hames demo

test: install
	$(BIN)/pytest -q -n $(TEST_WORKERS) --dist worksteal -m "not heavy"

test-heavy: install .venv/harness .venv/schemathesis .venv/node
	$(BIN)/pytest -q -n $(TEST_WORKERS) --dist worksteal --timeout 400 -m heavy

# In an environment of its own, since it needs an older jsonschema-rs than Hames does.
.venv/schemathesis: | install
	$(BIN)/uv venv --quiet --python $(BIN)/python $@
	$(BIN)/uv pip install --quiet --compile-bytecode --python $@/bin/python schemathesis==4.32.5

# Without its dependencies, since it pins a Pydantic AI that is older than the conformance suite.
.venv/harness: | install
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --no-deps --target $@ pydantic-ai-harness==0.81.0

.venv/node: | install
	npm install --silent --no-audit --no-fund --ignore-scripts --prefix $@ $(NODE_PACKAGES)

# The tests, with the oldest version that pyproject.toml allows of each dependency.
test-floors: install
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/floors
	$(BIN)/uv pip install --quiet --python .venv/floors/bin/python --resolution lowest-direct --requirement pyproject.toml --extra all
	$(BIN)/uv pip install --quiet --python .venv/floors/bin/python --group dev --editable .
	.venv/floors/bin/pytest -q -n $(TEST_WORKERS) --dist worksteal -m "not heavy"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/zensical build --strict

bench: install
	$(BIN)/python bench/compare.py
	$(BIN)/python bench/serve.py
	$(BIN)/python bench/imports.py

lock:
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-annotate --no-header \
		--extra all --group dev --output-file requirements.lock pyproject.toml
