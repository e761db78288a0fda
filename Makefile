# Every target sets up .venv by itself. docs/contributing.md describes them.
PYTHON ?= python3
VENV := .venv
BUILD := build/make
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
BIN := $(VENV)/bin

.PHONY: demo build build-developer test test-cpp test-python test-cuda gpu-report lint format docs bench sdist wheel \
	test-install test-aarch64 test-without-avx2 clean
.NOTPARALLEL:

## Trains a small GPT in bfloat16 and in several recipes. Pass options as ARGS="--text FILE".
demo: build
	$(BIN)/python examples/train_gpt.py $(ARGS)

INSTALL = $(BIN)/pip install --quiet --no-build-isolation --no-deps --editable . -Cbuild-dir=$(BUILD) \
	-Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON

build: $(VENV)/user.stamp
	@echo "Building nybble (about three minutes on two cores, the first time)"
	$(INSTALL) -Ccmake.define.NYBBLE_DEVELOPER=OFF

build-developer: $(VENV)/developer.stamp
	$(INSTALL) -Ccmake.define.NYBBLE_DEVELOPER=ON

clean:
	rm -rf build dist out

# ---- Tests ----

CTEST = $(BIN)/ctest --output-on-failure --no-tests=error --progress -j $(JOBS) --test-dir

test: lint test-cpp test-python

test-cpp: build-developer
	$(CTEST) $(BUILD)

test-python: build-developer
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n $(JOBS) --maxprocesses 8 --dist worksteal

## On this machine's GPUs or, with none, on emulated ones. `test` runs a quick share of it.
test-cuda: build-developer
	tools/test_cuda.sh $(BIN)/python

## For a GPU machine with no network: uses the Python on PATH as it is, and writes out/gpu/report.md.
gpu-report:
	$(PYTHON) tools/gpu_report.py

## The C++ tests on an emulated Arm core. Needs g++-aarch64-linux-gnu and qemu-user.
test-aarch64: $(VENV)/build.stamp
	$(BIN)/cmake -S . -B build/aarch64 -G Ninja --toolchain cmake/aarch64-linux-gnu.cmake -DNYBBLE_DEVELOPER=ON
	$(BIN)/cmake --build build/aarch64 -j $(JOBS) --target nybble_tests
	CXX=aarch64-linux-gnu-g++ $(CTEST) build/aarch64

## The C++ tests of the ordinary build, on an emulated core that has nothing after SSE2. Needs qemu-user.
test-without-avx2: build-developer
	OMP_WAIT_POLICY=passive qemu-x86_64 -cpu Opteron_G1,-sse3 $(BUILD)/tests/cpp/nybble_tests --gtest_brief=1

# ---- Style and docs ----

CPP_FILES = $(shell find include src python tests examples benchmarks -name '*.h' -o -name '*.cpp')

lint: build-developer
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	printf '%s\n' $(filter %.cpp,$(CPP_FILES)) | xargs -P $(JOBS) -n 1 $(BIN)/clang-tidy -p $(BUILD) --quiet

format: $(VENV)/lint.stamp
	$(BIN)/clang-format -i $(CPP_FILES)
	$(BIN)/ruff format

## Writes the site to build/docs. Any warning or broken link fails.
docs: $(VENV)/docs.stamp
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs . build/docs
	cp build/docs/README.html build/docs/index.html

# ---- Benchmarks ----

PROGRAMS = $(basename $(notdir $(shell grep -l '^if __name__ == "__main__"' benchmarks/*.py)))
BENCHMARKS ?= cpp $(filter-out gpu survey,$(PROGRAMS)) $(if $(wildcard /dev/nvidiactl),gpu) $(filter survey,$(PROGRAMS))

## Runs them all, even if one fails. Pass BENCHMARKS="matmul block" for some.
bench: build-developer $(VENV)/bench.stamp
	$(MAKE) --keep-going --no-print-directory $(addprefix bench-,$(BENCHMARKS))

bench-%:
	$(BIN)/python benchmarks/$*.py

bench-collectives:
	$(BIN)/torchrun --standalone --nproc-per-node 2 benchmarks/collectives.py
	mpirun -n 2 $(BIN)/python benchmarks/collectives.py
	mpirun -n 2 $(BUILD)/benchmarks/cpp/nybble_collectives

bench-cpp:
	$(BUILD)/benchmarks/cpp/nybble_benchmark

# ---- Packages ----

sdist: $(VENV)/dist.stamp
	rm -f dist/*.tar.gz
	$(BIN)/python -m build --sdist

## Builds the sdist into dist/*.whl, for .venv's Python and for systems no older than this one.
wheel: sdist
	rm -rf build/wheel
	$(BIN)/pip wheel --no-deps --no-cache-dir --wheel-dir build/wheel dist/*.tar.gz
	$(BIN)/auditwheel repair --exclude libgomp.so.1 --wheel-dir dist build/wheel/*.whl

## Installs the last commit, or SOURCE, into a new environment and runs the first examples. ARGS=--help lists options.
SOURCE ?= git+file://$(CURDIR)
test-install: $(VENV)/build.stamp $(VENV)/lint.stamp
	$(BIN)/python tools/check_install.py $(SOURCE) $(ARGS)

# ---- The environment: a stamp stands for the dependency group of its name in pyproject.toml ----

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet 'pip>=25.3'
	$(BIN)/pip install --group $*
	touch $@
