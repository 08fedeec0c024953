BENCHES += bench-queue

.PHONY: bench-queue

bench-queue: test-builds ## Measure the queue and the history
	$(GO) test -v -run WorkGained -bench BookedWhile -benchtime 1x ./limiter/internal/schedule -gains
	$(GO) test -run '^$$' -bench . -benchtime 1x ./tests/users
