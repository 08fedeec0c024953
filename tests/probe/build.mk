TEST_BUILDS += build/test/probe

build/test/probe: tests/probe/c/probe.c
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(WARNINGS) -o $@ $< -ldl
