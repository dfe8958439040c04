# A thin front for CMake.
#
#   make           build into build/
#   make run       build the library and the command, then run a checked all-reduce benchmark
#   make test      build, then run every test; test-c and test-python run one half
#   make install   build, then install under PREFIX; DESTDIR stages it
#   make lint      check format, static analysis, types and layers
#   make format    reformat the sources
#   make clean     remove what was compiled
#
# Options, as in `make test BUILD=build-tsan CUDA=0 SANITIZE=thread`:

# The build folder.
BUILD = build
# 0 leaves out the GPU kernels. Otherwise they are built if nvcc is found.
CUDA = 1
# 1 makes warnings errors.
WERROR = 0
# A value for -fsanitize=.
SANITIZE =
# Regular expressions that select C tests, and that leave some out. With TESTS, no others run.
TESTS = .
EXCEPT = ^$$
# Where to install.
PREFIX = /usr/local
# More arguments for CMake.
CMAKE_FLAGS =
JOBS := $(shell nproc)
# Many tests mostly wait, so more run at once than there are cores.
TEST_JOBS = 4

export RONDO_BUILD_DIR := $(abspath $(BUILD))
MAKEFLAGS += --no-print-directory

TOOL = sh tools/run_tool.sh "$(BUILD)/venv"
CONFIGURE = $(TOOL) cmake -S . -B "$(BUILD)" -DRONDO_CUDA=$(if $(filter 0,$(CUDA)),OFF,ON) \
    -DRONDO_WERROR=$(if $(filter 1,$(WERROR)),ON,OFF) -DRONDO_SANITIZE=$(SANITIZE) $(CMAKE_FLAGS)
COMPILE = $(TOOL) cmake --build "$(BUILD)" --parallel $(JOBS)
RONDO = "$(BUILD)/bin/rondo"
BENCH = $(RONDO) bench all_reduce -n 20 -b 8 -e 64M -f 8 --ranks 2
C_FILES = $(shell find $(wildcard bench examples include plugins python src tests tools) \
                       -name '*.[ch]' -o -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: all configure install run test test-c test-python lint lint-format lint-c lint-python \
        lint-layers format clean
.NOTPARALLEL:

all: configure
	@$(COMPILE)

configure:
	@$(CONFIGURE)

install: all
	@$(TOOL) cmake --install "$(BUILD)" --prefix "$(PREFIX)"

# Ninja writes the compiler's errors to stdout, so the whole log is shown after a failure.
run:
	@mkdir -p "$(BUILD)"
	@echo 'Building Rondo in $(BUILD), with the log in $(BUILD)/run.log. The first build takes minutes.'
	@{ $(CONFIGURE) && $(COMPILE) --target rondo_command; } >"$(BUILD)/run.log" 2>&1 || \
	    { cat "$(BUILD)/run.log" >&2; exit 1; }
	@$(BENCH) --device host
	@if $(RONDO) info | grep -q '^GPU 0' && ! $(RONDO) info | grep -q '^GPU kernels: none'; then \
	    $(BENCH) --device cuda; \
	else \
	    echo 'No GPU to use, or no GPU kernels in this build: skipping the device benchmark.'; \
	fi

test: test-c $(if $(filter .,$(TESTS)),test-python)

# CTest says nothing of the cases that a passing program skipped, but its log does.
test-c: all
	@NCCL_SOCKET_IFNAME=lo $(TOOL) ctest --test-dir "$(BUILD)" -R '$(TESTS)' -E '$(EXCEPT)' --parallel $(TEST_JOBS) \
	    --output-on-failure --no-tests=error
	@awk '/^[0-9]+\/[0-9]+ Test: / { program = $$3 } \
	      /^skipped: / { reason = substr($$0, 10) } \
	      /^skip / { print "SKIPPED " program " " $$2 ": " reason }' \
	    "$(BUILD)/Testing/Temporary/LastTest.log"

test-python: all
	@$(TOOL) pytest

lint: lint-format lint-layers lint-python lint-c

lint-format:
	@$(TOOL) clang-format --dry-run --Werror $(C_FILES)
	@$(TOOL) ruff format --check

lint-layers:
	python3 tools/check_layers.py .

lint-python:
	@$(TOOL) ruff check
	@$(TOOL) mypy

# Every C file that the build compiles, and through them the headers.
lint-c: configure
	@$(TOOL) clang-tidy --version >/dev/null
	PATH="$$PATH:$(RONDO_BUILD_DIR)/venv/bin" python3 tools/tidy.py "$(BUILD)"

format:
	@$(TOOL) clang-format -i $(C_FILES)
	@$(TOOL) ruff format

clean:
	@if [ -f "$(BUILD)/CMakeCache.txt" ]; then $(TOOL) cmake --build "$(BUILD)" --target clean; fi
