TEST_TOOLS := $(filter-out pytorch,$(TEST_TOOLS))
BENCHES += bench-frameworks

.PHONY: test-frameworks bench-frameworks

test-frameworks: prerequisites test-builds ## Run real PyTorch and llama.cpp on the simulator; fetches 4 GB, and needs root
	tests/lab/fetch pytorch llama-vulkan
	LAB_FRAMEWORKS=true $(GO) test -count=1 -timeout 20m $(TESTFLAGS) ./tests/frameworks
	LAB_FRAMEWORKS=true $(GO) test -count=1 -timeout 20m -run 'PyTorch|Llama' $(TESTFLAGS) ./tests/gpu ./tests/vulkan

bench-frameworks: test-builds ## Measure what PyTorch pays for a share, and an owner for a borrower's cache
	LAB_FRAMEWORKS=true $(GO) test -run '^$$' -bench . -benchtime 1x -timeout 30m ./tests/frameworks
