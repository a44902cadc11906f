# The C++ side. The repository's own Makefile calls these targets.

ROOT := $(abspath ../..)
BUILD := $(ROOT)/build/trtllm
PYTHON ?= $(firstword $(wildcard $(ROOT)/.venv/bin/python) $(shell command -v python3))
CONFIGURE := cmake --log-level=WARNING -DCMAKE_COMPILE_WARNING_AS_ERROR=ON
COMPILE = cmake --build $(1) --parallel $(shell nproc)
SOURCES := $(shell find adapter stand_in tests -name '*.cpp' -o -name '*.cu' -o -name '*.h')
MAKEFLAGS += --no-print-directory

.PHONY: stand-in stand-in-unlocked test test-address test-thread lint format check-headers

# Installs the stand-in Executor in build/trtllm/prefix, with the adapter built against it.
# The Rust and Python tests ask for it themselves, perhaps at the same time.
stand-in:
	@mkdir -p $(BUILD)
	@flock $(BUILD)/lock $(MAKE) stand-in-unlocked

stand-in-unlocked:
	$(CONFIGURE) -S stand_in -B $(BUILD)/stand-in -DCMAKE_INSTALL_PREFIX=$(BUILD)/prefix \
		-DPython_EXECUTABLE=$(shell command -v $(PYTHON))
	+$(call COMPILE,$(BUILD)/stand-in)
	cmake --install $(BUILD)/stand-in
	$(CONFIGURE) -S . -B $(BUILD)/adapter -DCMAKE_INSTALL_PREFIX=$(BUILD)/prefix \
		-DTRTLLM_ROOT=$(BUILD)/prefix
	+$(call COMPILE,$(BUILD)/adapter)
	cmake --install $(BUILD)/adapter

# GoogleTest, once under each sanitizer.
test: test-address test-thread

test-address test-thread: test-%:
	$(CONFIGURE) -S tests -B $(BUILD)/$* -DSANITIZER=$*
	+$(call COMPILE,$(BUILD)/$*)
	$(BUILD)/$*/run_tests

lint:
	$(dir $(shell command -v $(PYTHON)))clang-format --dry-run --Werror $(SOURCES)

format:
	$(dir $(shell command -v $(PYTHON)))clang-format -i $(SOURCES)

# Compiles the adapter against NVIDIA's own headers, which include CUDA's, and its kernel with nvcc.
CUDA_PACKAGES := nvidia-cuda-runtime nvidia-cuda-crt nvidia-cuda-cccl nvidia-cuda-nvcc nvidia-nvvm
CUDA_INCLUDE ?= $(BUILD)/cuda/nvidia/cu13/include

check-headers: | $(CUDA_INCLUDE)
	$(if $(TRTLLM_INCLUDE),,$(error Set TRTLLM_INCLUDE to the cpp/include folder of TensorRT-LLM))
	$(CONFIGURE) --fresh -S . -B $(BUILD)/headers -DHEADERS_ONLY=ON \
		-DTRTLLM_INCLUDE=$(abspath $(TRTLLM_INCLUDE)) -DCUDA_INCLUDE=$(CUDA_INCLUDE)
	+$(call COMPILE,$(BUILD)/headers) --clean-first

$(BUILD)/cuda/nvidia/cu13/include:
	$(if $(shell $(PYTHON) -m uv --version 2>/dev/null),$(PYTHON) -m uv,$(PYTHON) -m) \
		pip install --quiet --no-deps --target $(BUILD)/cuda $(CUDA_PACKAGES:%='%==13.1.*')
	ln -s lib $(BUILD)/cuda/nvidia/cu13/lib64
