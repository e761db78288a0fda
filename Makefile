# Every target sets up .venv by itself. It needs a C++20 compiler with OpenMP, make and Python 3.10 or later.
PYTHON ?= python3
VENV := .venv
BUILD := build/make
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
BIN := $(VENV)/bin

SOURCE_DIRS := include src python tests examples benchmarks
CPP_FILES = $(shell find $(SOURCE_DIRS) -name '*.h' -o -name '*.cpp')
# clang-tidy brings no omp.h, so it looks last among the compiler's own headers.
TIDY = $(BIN)/clang-tidy -p $(BUILD) --quiet --extra-arg=-idirafter$(shell $(CXX) -print-file-name=include)

.PHONY: demo test test-cpp test-python test-cuda gpu-report lint format bench build build-developer clean
.NOTPARALLEL:

## Trains a small GPT in bfloat16 and in several recipes. Pass options as ARGS="--text FILE".
demo: build
	$(BIN)/python examples/train_gpt.py $(ARGS)

test: lint test-cpp test-python

test-cpp: build-developer
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure --no-tests=error --progress -j $(JOBS)

test-python: build-developer
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n $(JOBS) --maxprocesses 8 --dist worksteal

## On this machine's GPUs or, with none, on emulated ones. `test` runs a quick share of it.
test-cuda: build-developer
	tools/test_cuda.sh $(BIN)/python

## For a GPU machine with no network: uses the Python on PATH as it is, and writes out/gpu/report.md.
gpu-report:
	$(PYTHON) tools/gpu_report.py

lint: build-developer
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	printf '%s\n' $(filter %.cpp,$(CPP_FILES)) | xargs -P $(JOBS) -n 1 $(TIDY)

format: $(VENV)/developer.stamp
	$(BIN)/clang-format -i $(CPP_FILES)
	$(BIN)/ruff format

## Pass BENCHMARKS="matmul block" for some of them.
BENCHMARKS ?= quantize gemm matmul untuned few_tokens fused linear layers attention block training generate jit_functions
bench: build-developer $(VENV)/bench.stamp
	set -e; for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py; done
	$(BUILD)/benchmarks/cpp/nybble_benchmark

# One build folder serves both kinds of build, so the library is compiled once.
INSTALL = $(BIN)/pip install --quiet --no-build-isolation --no-deps --editable . -Cbuild-dir=$(BUILD) \
	-Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON

build: $(VENV)/user.stamp
	@echo "Building nybble (about three minutes on two cores, the first time)"
	$(INSTALL) -Ccmake.define.NYBBLE_DEVELOPER=OFF

build-developer: $(VENV)/developer.stamp
	$(INSTALL) -Ccmake.define.NYBBLE_DEVELOPER=ON

$(VENV)/user.stamp: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/pip install --group build --group demo
	touch $@

$(VENV)/developer.stamp: $(VENV)/user.stamp
	$(BIN)/pip install --quiet --group test --group lint
	touch $@

$(VENV)/bench.stamp: $(VENV)/user.stamp
	$(BIN)/pip install --quiet --group bench
	touch $@

clean:
	rm -rf build out
