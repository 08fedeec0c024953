BENCHES += bench-mig

.PHONY: bench-mig

bench-mig: ## Compare the placing of partitions with first fit, and with hindsight
	$(GO) test -run '^$$' -bench Placement -benchtime 1x ./limiter/internal/mig
