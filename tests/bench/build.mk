TEST_BUILDS += build/test/cost
BENCHES += bench-intercept

.PHONY: bench-intercept

build/test/cost: tests/bench/c/cost.c
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(WARNINGS) -std=gnu11 -o $@ $< -ldl

bench-intercept: build/test/cost $(INTERCEPT_LIBS) $(BIN)/simgpu ## Measure the library; PEER=FILE measures a preloaded one beside it
	$(GO) test -run '^$$' -bench Intercept -benchtime 7x ./tests/bench -args -peer='$(PEER)'
