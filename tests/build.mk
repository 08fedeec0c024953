TOOLS := build/tools
LINTERS := $(TOOLS)/linters/bin
CLANG := $(TOOLS)/clang/bin

# What the tests fetch. Fetching it beforehand keeps that out of their time limit.
TEST_TOOLS = $(filter-out linters clang docker-ubuntu,$(shell awk '/^[a-z]/ {print $$1}' tests/lab/tools.txt))

sources = $(shell find $(filter-out build/,$(wildcard */)) .ci -type f -name '$(1)')
GO_FILES = $(call sources,*.go)
C_FILES = $(call sources,*.[ch])
PYTHON_FILES = $(call sources,*.py)
SHELL_FILES = $(shell grep -lE '^.!.*(/| )(ba)?sh$$' $(filter-out %.md,$(call sources,*)))

# Each build.mk adds what clang-tidy needs to compile its C, such as include folders.
TIDY_FLAGS ?=

LINTS += lint-go lint-c lint-shell lint-python

# The packages whose tests use neither the lab nor the simulator, and so need no root and no tool.
UNIT_PACKAGES = $(shell $(GO) list -f '{{.ImportPath}} {{.Imports}} {{.TestImports}} {{.XTestImports}}' ./... | \
	grep -w testing | grep -vE '/tests/(lab|simgpu)' | cut -d' ' -f1)
# The programs that the packages under tests/ start are out of the race detector's reach, except
# the gpu-shared that tests/race builds with it. Compiling the Kubernetes libraries for it takes
# minutes, so test-kube-full has the packages that use them.
RACE_PACKAGES = $(shell $(GO) list ./... | grep -vE '/tests/|/kube(/|$$)|-kubelet$$') ./tests/race

.PHONY: prerequisites test test-quick test-unit test-race test-tools format linters lint-go lint-c lint-shell lint-python

prerequisites:
	@GO='$(GO)' CC='$(CC)' tests/prerequisites build

# The tests start programs that go cannot see into, so it must not cache their results.
test: prerequisites test-builds test-tools ## Run every test that needs no card; those with containers need root
	$(GO) test -count=1 -timeout 20m $(TESTFLAGS) ./...
	@TESTFLAGS="$(subst ",,$(TESTFLAGS))" tests/prerequisites skipped

test-quick: prerequisites test-builds ## Run the tests that start no engine and take little time
	$(GO) test -count=1 -short $(TESTFLAGS) ./...

test-unit: prerequisites ## Run the unit tests, which need no root, no fetched tool and nothing built
	@$(GO) test -count=1 $(TESTFLAGS) $(UNIT_PACKAGES)

test-race: prerequisites test-builds ## Run the product's own tests, but for kube/, and a loaded daemon under the race detector; needs root
	@$(GO) test -count=1 -race $(TESTFLAGS) $(RACE_PACKAGES)

# What cannot be had on this machine (status 77) is for the tests that need it to report.
test-tools:
	tests/lab/fetch $(TEST_TOOLS) || [ $$? = 77 ]

linters:
	tests/lab/fetch linters clang

format: linters ## Format the Go, C and Python sources
	$(LINTERS)/gofumpt -w $(GO_FILES)
	$(CLANG)/clang-format -i $(C_FILES)
	$(LINTERS)/ruff format --no-cache --line-length 100 $(PYTHON_FILES)

lint-go: linters
	$(LINTERS)/golangci-lint run ./...
	$(GO) vet ./...

lint-c: linters
	@$(CLANG)/clang-format --dry-run --Werror $(C_FILES)
	@printf '%s\n' $(filter %.c,$(C_FILES)) | xargs -P $$(nproc) -I{} \
		$(CLANG)/clang-tidy --quiet {} -- -fno-caret-diagnostics $(WARNINGS) $(TIDY_FLAGS)

lint-shell: linters
	$(LINTERS)/shellcheck $(SHELL_FILES)

lint-python: linters
	$(LINTERS)/ruff format --no-cache --line-length 100 --diff $(PYTHON_FILES)
	$(LINTERS)/ruff check --no-cache --line-length 100 --select E,F,W,B,I,UP,SIM $(PYTHON_FILES)
	$(LINTERS)/mypy --strict --ignore-missing-imports --cache-dir build/mypy $(PYTHON_FILES)
