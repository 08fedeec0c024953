BENCHES += bench-watchdog

.PHONY: bench-watchdog test-soak fuzz

bench-watchdog: test-builds ## Measure the time from overrun to kill, and what the daemon costs
	$(GO) test -run '^$$' -bench OverrunToKill -benchtime 200x ./tests/watchdog
	$(GO) test -run '^$$' -bench Daemon -benchtime 1x -timeout 20m ./tests/watchdog

SEED ?= 1

DAYS ?= 100000

test-soak: test-builds ## Run the watchdog's soak and the crash tests for longer, from SEED, and simulate DAYS days; needs root
	CI=true $(GO) test -count=1 -timeout 60m -v ./tests/watchdog -run 'Soak|Kills' -skip KillsUnder -seed $(SEED) -scale 5
	CI=true $(GO) test -count=1 -timeout 60m -v ./tests/watchdog -run KillsUnder -seed $(SEED) -scale 20
	$(GO) test -count=1 -timeout 6h ./limiter/internal/schedule -run SimulatedDays -days $(DAYS)

FUZZ_TIME ?= 1m

# Left unbounded, shrinking one large page would take the whole time.
fuzz: test-builds ## Fuzz the request parser, the page reader and the socket, each for FUZZ_TIME
	for package in share internal/pages internal/server; do \
		$(GO) test -run '^$$' -fuzz . -fuzztime $(FUZZ_TIME) -fuzzminimizetime 20x ./limiter/$$package || exit; \
	done
