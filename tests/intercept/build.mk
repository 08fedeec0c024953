# The test programs and the host libraries, each plain and under the sanitizers.

INTERCEPT_TEST := build/test/intercept

sanitize_plain :=
sanitize_address := -O1 -fsanitize=address,undefined -fno-sanitize-recover=all
sanitize_thread := -O1 -fsanitize=thread

$(foreach kind,address thread,\
	$(call intercept_libraries,$(INTERCEPT_TEST)/$(kind),host,sanitize_$(kind)))

INTERCEPT_TESTS := $(addprefix $(INTERCEPT_TEST)/,\
	$(foreach kind,plain address thread,$(kind)/caller $(kind)/churn) \
	$(foreach kind,address thread,$(kind)/libcuda.so.1 $(kind)/libnvidia-ml.so.1))
TEST_BUILDS += $(INTERCEPT_TESTS)

$(INTERCEPT_TEST)/%/caller: tests/intercept/c/caller.c
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(WARNINGS) $(sanitize_$*) -o $@ $< -pthread -ldl

$(INTERCEPT_TEST)/%/churn: tests/intercept/c/churn.c $(INTERCEPT)/cuda/driver/types.h \
		$(INTERCEPT)/cuda/driver/calls.h | $(LIBEXEC)/host/libcuda.so.1
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(WARNINGS) $(sanitize_$*) -I$(INTERCEPT) -o $@ $< -pthread $| \
		-Wl,--allow-shlib-undefined

.PHONY: intercept-tests test-intercept
intercept-tests: $(INTERCEPT_LIBS) $(INTERCEPT_TESTS)

test-intercept: intercept-tests $(BIN)/simgpu $(BIN)/gpu-shared ## Run the library's tests, under ASan, UBSan and TSan too
	$(GO) test -count=1 $(TESTFLAGS) ./tests/intercept
