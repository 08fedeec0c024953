# The libraries that only `gpu-shared exec` uses, beside cuda-intercept's host/.

REFUSE_LIBS := $(foreach name,libcuda libnvidia-ml,$(LIBEXEC)/refuse/$(name).so.1 $(LIBEXEC)/refuse/$(name).so)
EXEC_LIBS := $(REFUSE_LIBS) $(LIBEXEC)/exec/libcuda.so.1 $(LIBEXEC)/exec/libnvidia-ml.so.1 \
	$(LIBEXEC)/exec-parking/libcuda.so.1

PRODUCT += $(EXEC_LIBS)
intercept: $(EXEC_LIBS)

# exec/ lies in the driver's place in root's mount namespace, and finds its share at a fixed path.
share_folder_exec := /run/gpu-shared-exec
$(call intercept_libraries,$(LIBEXEC)/exec,exec,INTERCEPT_RELEASE)

# refuse/ has all the names of host/, and each one fails: see refuse.c.
$(LIBEXEC)/refuse/%.so.1: $(INTERCEPT)/refuse/refuse.c $(INTERCEPT)/common/say.c $(LIBEXEC)/host/%.so.1
	@mkdir -p $(@D)
	readelf --wide --dyn-syms $(LIBEXEC)/host/$(@F) | awk '$$4 == "FUNC" && $$7 != "UND" && \
		$$8 !~ /^(cuInit|nvmlInit_v2|cuGetError.*|nvmlErrorString)$$/ \
		{ print $$8, "=", $$8 ~ /^cu/ ? "cuInit;" : "nvmlInit_v2;" }' >$(INTERCEPT_OBJ)/$*.refused
	$(CC) $(CFLAGS) $(INTERCEPT_FLAGS) $(filter %.c,$^) $(INTERCEPT_OBJ)/$*.refused -Wl,-soname,$(@F) -o $@

$(LIBEXEC)/refuse/%.so: $(LIBEXEC)/refuse/%.so.1
	cp $< $@

TEST_BUILDS += build/test/signals build/test/no-mount

build/test/signals build/test/no-mount: build/test/%: tests/e2e/testdata/%.c
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(WARNINGS) -o $@ $<
