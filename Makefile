# `make demo` and `make test` each set up all they need in .venv.

PYTHON ?= python3
BIN := .venv/bin

# The CUDA extra that fits the driver; without one, NVRTC alone.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| sed -n '1s/^\([0-9][0-9]*\)\..*/\1/p')
CUDA := $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo cuda13 || echo cuda12),nvrtc)

CUDA_SOURCES := $(shell find kernels_cu rtkernels examples tests benchmarks \
	-name '*.cu' -o -name '*.cuh' -o -name '*.h' -o -name '*.cpp')

.PHONY: demo test lint format docs

demo: .venv/has-examples
	$(if $(DRIVER),,RTKERNELS_SIMULATE=1) $(BIN)/python examples/generate.py

PYTEST := $(BIN)/python -m pytest
PADDLE_TESTS := tests/conformance/test_paddle.py tests/frameworks/test_paddle.py tests/fastdeploy

# Without a GPU: everything as an A100, the ops again as an H100, and then a check that between
# them they ran every kernel file.
test: .venv/has-test .venv/has-compilers $(if $(DRIVER),,.venv/has-engines .venv/has-paddle)
ifdef DRIVER
	$(PYTEST) -n auto
else
	rm -f $(LAUNCH_LOG)
	RTKERNELS_TARGET=sm_80 $(PYTEST) -n auto
	RTKERNELS_TARGET=sm_90 $(PYTEST) -n auto tests/ops tests/kernels tests/runtime/test_device.py
	PYTHONPATH=.venv/paddle RTKERNELS_TARGET=sm_80 $(PYTEST) -n auto $(PADDLE_TESTS)
	$(PYTEST) -m after_the_rest tests/test_every_kernel_runs.py

test: export LAUNCH_LOG := $(CURDIR)/.venv/launches
endif

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CUDA_SOURCES)

format: .venv/has-lint
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CUDA_SOURCES)

docs: .venv/has-docs
	$(BIN)/python -m docs.make_api
	$(BIN)/python -m benchmarks.report

$(BIN)/python:
	$(PYTHON) -m venv .venv

# On a GPU, the tests need JAX's CUDA plugin too.
.venv/has-test: ALSO := $(if $(DRIVER),'jax[$(CUDA)]')

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*,$(CUDA)]' $(ALSO)
	touch $@

# The oldest and the newest NVRTC that we claim, for tests/compilers.py, and a disassembler.
.venv/has-compilers: pyproject.toml | $(BIN)/python
	rm -rf .venv/compilers
	$(BIN)/pip install --quiet --no-deps --target .venv/compilers/oldest \
		'nvidia-cuda-nvrtc-cu12==12.8.*' nvidia-cuda-runtime-cu12 'cupy-cuda12x==14.*'
	$(BIN)/pip install --quiet --no-deps --target .venv/compilers/newest \
		'nvidia-cuda-nvrtc==13.*' 'cuda-bindings==13.*' 'nvidia-cuda-nvdisasm==13.*'
	touch $@

# Apart from the other packages and from each other, since each adapts to what it finds installed.
.venv/has-engines: $(wildcard tests/engines/requirements/*.txt) | $(BIN)/python
	rm -rf .venv/engines
	for list in $^; do $(BIN)/pip install --quiet --no-deps --no-compile --requirement $$list \
		--target .venv/engines/$$(basename $$list .txt) || exit; done
	touch $@

# Paddle's CPU build, apart for the reasons in tests/paddle_support.py, with what .venv lacks.
.venv/has-paddle: Makefile | $(BIN)/python
	rm -rf .venv/paddle
	$(BIN)/pip install --quiet --no-deps --no-compile --target .venv/paddle \
		paddlepaddle==3.3.1 httpx pillow protobuf
	touch $@
