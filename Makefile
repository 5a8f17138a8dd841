# uv finds or downloads the Python in .python-version. If uv is absent, pip installs it into .uv.
PYTHON ?= python3
UV := $(or $(shell command -v uv),.uv/bin/uv)
BIN := .venv/bin
# A dependency with no wheel is an error, since compiling one can take many minutes.
SYNC_OPTIONS := --frozen --inexact --no-build
# The Python of Raspberry Pi OS and OpenWrt.
AGENT_PYTHON := 3.11

.PHONY: demo test test-unit test-agent lint install

demo: .venv/.installed
	@$(BIN)/python -m compileall -q server sniffer
	@exec $(BIN)/probetrack demo

test: .venv/.installed-dev test-agent
	@$(BIN)/python -m compileall -q server sniffer
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

test-unit: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile tests/unit

# The agent alone, on the oldest Python that it supports. `test` runs its processes from here too.
test-agent: .venv-agent/.installed
	.venv-agent/bin/pytest --noconftest tests/unit/agent

lint: .venv/.installed-dev .venv-agent/.installed node_modules/.package-lock.json
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --python-version $(AGENT_PYTHON) --config-file= --strict --python-executable .venv-agent/bin/python sniffer
	$(BIN)/lint-imports
	npx biome ci

install: .venv/.installed

.uv/bin/uv:
	@$(PYTHON) -m pip install --only-binary :all: --target .uv uv || { \
		echo "Install uv (https://docs.astral.sh/uv/), or pip for $(PYTHON)." >&2; exit 1; }

.venv/pyvenv.cfg: .python-version | $(UV)
	@$(UV) venv --clear .venv || { \
		echo "Install Python $$(cat .python-version), then run make again." >&2; exit 1; }

.venv/.installed: pyproject.toml uv.lock .venv/pyvenv.cfg | $(UV)
	$(UV) sync $(SYNC_OPTIONS) --no-dev
	@touch $@

.venv/.installed-dev: pyproject.toml uv.lock .venv/pyvenv.cfg | $(UV)
	$(UV) sync $(SYNC_OPTIONS)
	@touch $@ .venv/.installed

# uv.lock is resolved for the server's Python, so here its versions serve as constraints.
.venv-agent/.installed: sniffer/pyproject.toml uv.lock | $(UV)
	$(UV) venv --clear --no-project --python $(AGENT_PYTHON) .venv-agent
	$(UV) export --quiet --frozen --no-emit-project --no-hashes --output-file .venv-agent/constraints.txt
	$(UV) pip install --python .venv-agent --constraint .venv-agent/constraints.txt \
		--editable sniffer hypothesis pytest pytest-timeout
	@touch $@

node_modules/.package-lock.json: package-lock.json
	npm ci
