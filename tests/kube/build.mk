include tests/kube/dra.mk

# Only test-kube-full needs these.
TEST_TOOLS := $(filter-out hera flytekit,$(TEST_TOOLS))

.PHONY: test-kube-full

test-kube-full: test-builds ## Run the Kubernetes tests, the slow ones too; needs root
	CI=true $(GO) test -count=1 -timeout 30m $(TESTFLAGS) ./tests/kube -slow
