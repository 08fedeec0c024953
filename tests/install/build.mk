# Only `make packages` and `make test-install` need these.
TEST_TOOLS := $(filter-out gcc-amd64 gcc-arm64 debootstrap qemu,$(TEST_TOOLS))

DEBIAN_ROOT := $(TOOLS)/debian

.PHONY: test-install

# Docker under systemd needs cgroups that it can write, which systemd-nspawn gives only in v2.
test-install: test-builds packages $(DEBIAN_ROOT)/.made ## Install the packages in a fresh Debian under systemd; needs root
	tests/lab/fetch pytorch
	CI=true LAB_FRAMEWORKS=true LAB_CGROUPS=v2 $(GO) test -count=1 -timeout 30m $(TESTFLAGS) ./tests/install -run Package -release

$(DEBIAN_ROOT)/.made: tests/install/make-debian
	$< $(@D)
	touch $@

BENCHES += bench-metrics

.PHONY: bench-metrics

bench-metrics: ## Measure the memory that two scrapes take on a node with 1,024 shares of 16 GPUs
	$(GO) test -run '^$$' -bench Scrapes -benchtime 5x ./limiter/internal/metrics
