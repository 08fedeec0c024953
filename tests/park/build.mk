BENCHES += bench-park

.PHONY: bench-park

bench-park: test-builds ## Measure what parking costs and gains
	$(GO) test -run TakeTurns -bench . -benchtime 1x ./tests/park -every-byte
