# Every target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-full lint bytecode bench measure bench-pytorch gpu-check arm-check clean

demo: $(VENV)/core.stamp
	$(BIN)/plait demo

test: lint bytecode
	$(BIN)/pytest -n 2

test-full: lint bytecode
	$(BIN)/pytest -n 2 -m "" --hypothesis-profile=full

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The benchmarks pin another PyTorch than the tests, so they have an environment of their own.
bench:
	$(MAKE) measure VENV=$(VENV)/bench

# OpenVINO's only other dependency is its telemetry, which it runs without.
measure: $(VENV)/bench.stamp bytecode
	$(BIN)/pip install --quiet --no-deps openvino==2026.5.1
	$(BIN)/python -m benchmarks.step
	$(BIN)/python -m benchmarks.step --precision bfloat16 \
	  resnet9 resnet18 resnet50 mobilenet_v2 convnext_tiny vit_small
	$(BIN)/python -m benchmarks.precision
	$(BIN)/python -m benchmarks.inference
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.cores
	$(BIN)/python -m benchmarks.operators
	$(BIN)/python -m benchmarks.layers
	$(BIN)/python -m benchmarks.photos
	$(BIN)/python -m benchmarks.jpeg
	$(BIN)/python -m benchmarks.ranks fused training
	$(BIN)/python -m benchmarks.monitor
	$(BIN)/python -m benchmarks.defaults

# These need timm and transformers, which the tests' environment has. They take two hours.
bench-pytorch: $(VENV)/dev.stamp bytecode
	$(BIN)/python -m benchmarks.backend --rounds 2
	$(BIN)/python -m benchmarks.fine_tuning
	$(BIN)/python -m benchmarks.cracks
	$(BIN)/python -m benchmarks.families

# Tests and benchmarks start many processes, and the environment may keep them from writing this.
bytecode: | $(BIN)/pip
	$(BIN)/python -m compileall -q src

gpu-check: $(VENV)/dev.stamp bytecode
	$(BIN)/python -m tests.gpu_check

arm-check: $(VENV)/dev.stamp bytecode
	$(BIN)/python -m tests.arm.check

clean:
	rm -rf $(VENV) build dist

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	  "Plait needs Python 3.11 or later; try: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/core.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/%.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@ $(VENV)/core.stamp
