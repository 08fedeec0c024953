BENCHES += bench-host

.PHONY: bench-host

bench-host: test-builds ## Measure what a program with no wrapper pays for its share; fetches 4 GB
	tests/lab/fetch pytorch
	$(GO) test -run '^$$' -bench Join -benchtime 200x ./tests/host
	LAB_FRAMEWORKS=true $(GO) test -run '^$$' -bench PyTorch -benchtime 15x ./tests/host
