# Each folder keeps its rules in a build.mk, which adds what `make` builds to
# PRODUCT, what only tests need to TEST_BUILDS, and its own lint and benchmark
# targets to LINTS and BENCHES.

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:

GO ?= go
CFLAGS ?= -O2 -g
WARNINGS := -Wall -Wextra -Werror
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)

BIN := build/bin
LIBEXEC := build/libexec/gpu-shared

PRODUCT :=
TEST_BUILDS :=
LINTS :=
BENCHES :=

include $(wildcard */build.mk tests/*/build.mk)

.PHONY: all test-builds lint bench clean help FORCE

all: $(PRODUCT) ## Build the programs, the libraries and the simulator under build/

test-builds: all $(TEST_BUILDS) ## Build all that the tests run

lint: $(LINTS) ## Run the formatters' checks, the linters and the type checks

bench: test-builds ## Measure what gpu-shared costs, beside the same work without it
	$(MAKE) -j1 $(BENCHES)

clean: ## Remove everything built or fetched
	rm -rf build

help: ## List the tasks
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | sort | expand -t 20
