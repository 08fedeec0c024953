include tests/kube/dra.mk

# Only test-kube-full needs these.
TEST_TOOLS := $(filter-out hera flytekit,$(TEST_TOOLS))

.PHONY: test-kube-full

test-kube-full: test-builds ## Run the Kubernetes tests, the slow ones too, and kube/'s under the race detector; needs root
	$(GO) test -count=1 -race $(TESTFLAGS) ./kube/...
	CI=true $(GO) test -count=1 -timeout 30m $(TESTFLAGS) ./tests/kube -slow

BENCHES += bench-scheduler

.PHONY: bench-scheduler test-kueue

bench-scheduler: test-builds ## Have our scheduler and the stock one each place 5,000 pods on 200 nodes of 8 cards
	$(GO) test -run '^$$' -bench '^BenchmarkScheduler' -benchtime 1x -timeout 30m ./tests/kube

test-kueue: test-builds ## Run a queue of Jobs under Kueue, which you have built as KUEUE/bin/manager in its source; needs root
	CI=true $(GO) test -count=1 -run Kueue $(TESTFLAGS) ./tests/kube -kueue $(abspath $(or $(KUEUE),$(error give KUEUE=FOLDER)))

.PHONY: test-volcano

test-volcano: test-builds ## Run Volcano's scheduler, which you have built as VOLCANO/vc-scheduler in its source; needs root
	CI=true $(GO) test -count=1 -run Volcanos $(TESTFLAGS) ./tests/kube -volcano $(abspath $(or $(VOLCANO),$(error give VOLCANO=FOLDER)))
