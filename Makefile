# Each target does its own set-up, in a virtual environment at .venv.
#
#   make serve [MODEL=hub/id] [ARGS='--port 8080']    answer on port 3000
#   make test [ARGS='-k stream'] [WORKERS=4]          Rust, C++ and Python tests
#   make test-slow                                    the few Python tests that take minutes
#   make lint, make format
#   make options                                      regenerate what is derived from the flags
#   make check-headers TRTLLM_INCLUDE=DIR             compile the adapter against NVIDIA's headers
#   make check-source TRTLLM_SOURCE=DIR               compare the Python stand-in with NVIDIA's source
#   make check-gpus [ARGS=8.6]                        compile the kernels for other GPUs, without one
#   make soak [ARGS=--real-model]                     a million requests, or ten minutes
#   make fuzz [EXAMPLES=20000]                        fuzz the router's parsers, and the readers of job and engine files
#   make wheel                                        build dist/*.whl

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
WORKERS ?= 2

VENV := $(CURDIR)/.venv
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --python $(BIN)/python
EXTENSION := python/tgi_trtllm/_native.abi3.so
LIBRARY := $(or $(CARGO_TARGET_DIR),target)/release/lib_native.$(if $(filter Darwin,$(shell uname)),dylib,so)
# Building, testing and linting select the same packages and profile, so they share one build.
CARGO_FLAGS := --release --workspace --locked
CPP := $(MAKE) -C backends/trtllm PYTHON='$(VENV)/bin/python'
CUDA_SOURCES = $(shell find python tests/gpu -name '*.cu' -o -name '*.cuh' -o -name '*.h')

export PATH := $(PATH):$(HOME)/.cargo/bin
export PYO3_BUILD_EXTENSION_MODULE := 1
export PYO3_PYTHON := $(VENV)/bin/python
# Without bytecode, every server that a test starts would compile PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE
MAKEFLAGS += --no-print-directory

# $(call require,TEST,WHAT IS MISSING,THE COMMAND THAT INSTALLS IT)
require = @$(1) >/dev/null 2>&1 || { printf '%s is missing. Install it with:\n    %s\n' '$(2)' '$(3)' >&2; exit 1; }

.PHONY: build serve test test-rust test-cpp test-python test-slow lint format options soak fuzz wheel check-gpus check-headers check-source rust-tools cpp-tools

build: rust-tools .venv/runtime.stamp $(BIN)/tgi-trtllm
	cargo build $(CARGO_FLAGS)
	@# Replaced by a rename, because a running server has the old file mapped.
	@cmp -s $(LIBRARY) $(EXTENSION) || { cp $(LIBRARY) $(EXTENSION).$$$$ && mv $(EXTENSION).$$$$ $(EXTENSION); }

serve: build
	$(BIN)/tgi-trtllm serve --model-id '$(MODEL)' $(ARGS)

test: cpp-tools test-rust test-cpp test-python

test-rust: build .venv/dev.stamp
	PROPTEST_RNG_SEED=0 cargo test $(CARGO_FLAGS)

test-cpp: cpp-tools .venv/dev.stamp
	$(CPP) test

test-python: build .venv/dev.stamp
	OMP_NUM_THREADS=1 $(BIN)/pytest -n $(WORKERS) --dist loadgroup $(ARGS)

test-slow: build .venv/dev.stamp
	OMP_NUM_THREADS=1 $(BIN)/pytest -n $(WORKERS) --dist loadgroup -m slow $(ARGS)

lint: rust-tools .venv/dev.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=python $(BIN)/lint-imports --no-cache --no-logo
	cargo fmt --all --check
	cargo clippy $(CARGO_FLAGS) --all-targets -- -D warnings
	$(BIN)/clang-format --dry-run --Werror $(CUDA_SOURCES)
	$(CPP) lint

format: rust-tools .venv/dev.stamp
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	cargo fmt --all
	$(BIN)/clang-format -i $(CUDA_SOURCES)
	$(CPP) format

options: build
	$(BIN)/python -m tools.generate_options

soak: build .venv/dev.stamp
	$(BIN)/python -m benchmarks.soak $(ARGS)

fuzz: build .venv/dev.stamp
	PROPTEST_CASES=$(or $(EXAMPLES),20000) cargo test $(CARGO_FLAGS)
	FUZZ_EXAMPLES=$(or $(EXAMPLES),20000) $(BIN)/pytest --timeout 0 tests/offline/test_fuzz.py tests/trt_engines/test_fuzz.py tests/schemas/test_random.py $(ARGS)

wheel: rust-tools | $(BIN)/uv
	$(BIN)/uv build --python $(BIN)/python --wheel --out-dir dist

check-gpus: build .venv/dev.stamp
	$(BIN)/python -m tests.gpu.compile_for $(ARGS)

check-headers: | $(BIN)/uv
	$(CPP) check-headers TRTLLM_INCLUDE='$(abspath $(TRTLLM_INCLUDE))'

check-source: build .venv/dev.stamp
	$(BIN)/python -m tests.llmapi.check_source '$(TRTLLM_SOURCE)'

rust-tools:
	$(call require,cargo --version,Rust,curl -sSf https://sh.rustup.rs | sh -s -- -y)
	$(call require,cc --version,A C compiler,sudo apt-get install build-essential)

cpp-tools:
	$(call require,c++ --version,A C++ compiler,sudo apt-get install build-essential)
	$(call require,cmake --version,CMake,sudo apt-get install cmake)
	$(call require,c++ -std=c++17 -E -include gtest/gtest.h -x c++ /dev/null,GoogleTest,sudo apt-get install libgtest-dev)

$(BIN)/uv:
	$(call require,$(PYTHON) -c 'import ensurepip; import sys; assert sys.hexversion >= 0x030A0000',Python 3.10 or later with venv,sudo apt-get install python3-venv python3-dev)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

.venv/runtime.stamp: pyproject.toml | $(BIN)/uv
	$(INSTALL) -r pyproject.toml
	@touch $@

.venv/dev.stamp: .venv/runtime.stamp
	$(INSTALL) -r pyproject.toml --group dev
	$(INSTALL) --no-deps --group templates
	$(INSTALL) --no-deps --group quantizers --target .venv/quantizers
	@touch $@

# An editable install, by hand: maturin's own would compile the Rust a second time.
$(BIN)/tgi-trtllm: | $(BIN)/uv
	@printf '%s\n' '$(CURDIR)/python' '$(CURDIR)/python/client' \
		> "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/tgi_trtllm.pth"
	@printf '#!/bin/sh\nexec "%s" -m tgi_trtllm "$$@"\n' '$(VENV)/bin/python' > $@
	@chmod +x $@
