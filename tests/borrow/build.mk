BENCHES += bench-borrow

.PHONY: bench-borrow

bench-borrow: test-builds ## Measure what borrowing costs and gains
	$(GO) test -run '^$$' -bench . -benchtime 1x ./tests/borrow
