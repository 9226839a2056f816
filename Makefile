PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Or each of the many processes that the tests start would compile mpcl again.
unexport PYTHONDONTWRITEBYTECODE
# Tests run on this many workers. With 0 they run in pytest's own process, as a debugger needs.
WORKERS ?= 2
PYTEST := $(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal

.PHONY: demo test test-slow test-compat lint docs bench gpu-check

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Python 3.12 gets megatron-core 0.21, and 3.11 gets 0.16.1.
$(INSTALLED): pyproject.toml constraints.txt .ci/torchvision | $(BIN)/pip
	$(BIN)/pip install --quiet $$(grep '^torch==' constraints.txt)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@# The tests need few of these peers' dependencies, and the next command adds those.
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps \
		colpali-engine lightly open_clip_torch
	.ci/torchvision $(VENV)
	touch $@

demo: $(INSTALLED)
	launch/single_node.sh configs/demo.yaml $(ARGS)

test: $(INSTALLED)
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: $(INSTALLED)
	$(PYTEST) -m slow $(ARGS)

test-compat: $(INSTALLED)
	.ci/compat

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

bench: $(INSTALLED)
	$(BIN)/mpcl bench $(ARGS)

# Uses the machine's own Python: it needs only torch, Triton and pytest.
gpu-check:
	PYTHON=$(PYTHON) .ci/gpu-check
