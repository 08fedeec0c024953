TEST_BUILDS += build/test/load build/test/scenes
BENCHES += bench-compute bench-priority

.PHONY: bench-compute bench-priority

build/test/load build/test/scenes: build/test/%: tests/compute/c/%.c tests/compute/c/client.h
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(WARNINGS) -std=gnu11 -o $@ $< -ldl -lm -pthread

bench-compute: all build/test/load build/test/cost ## Measure compute shares; PLOT=FILE draws them over time
	$(GO) test -run '^$$' -bench . -skip Priority -benchtime 1x -timeout 30m ./tests/compute -args -plot='$(abspath $(PLOT))'

bench-priority: all build/test/load ## Measure a service's latency beside training
	$(GO) test -run '^$$' -bench Priority -benchtime 1x -timeout 30m ./tests/compute

TEST_BUILDS += build/test/address/scenes build/test/thread/scenes

build/test/%/scenes: tests/compute/c/scenes.c tests/compute/c/client.h
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(WARNINGS) $(sanitize_$*) -std=gnu11 -o $@ $< -ldl -pthread
