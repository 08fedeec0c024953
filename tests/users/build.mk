BENCHES += bench-queue

.PHONY: bench-queue

bench-queue: test-builds ## Measure the queue and the history
	$(GO) test -run '^$$' -bench BookedWhile -benchtime 1x ./limiter/internal/admit
	$(GO) test -run '^$$' -bench . -benchtime 1x ./tests/users
