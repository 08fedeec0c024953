# The simulator's driver for Vulkan, and a program that the tests drive. Both need Khronos's headers.
VULKAN_TOOL := build/tools/vulkan
VULKAN_FLAGS := -idirafter $(VULKAN_TOOL)/include
VULKAN_BUILDS := build/simgpu/libGLX_nvidia.so build/test/vulkan-probe

TEST_TOOLS := $(filter-out llama-vulkan,$(TEST_TOOLS))
TEST_BUILDS += $(if $(wildcard $(VULKAN_TOOL)/.fetched),$(VULKAN_BUILDS))
TIDY_FLAGS += $(VULKAN_FLAGS)
BENCHES += bench-vulkan

build/simgpu/libGLX_nvidia.so: tests/simgpu/vulkan/driver.c tests/simgpu/link/graphics.h
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(WARNINGS) $(VULKAN_FLAGS) -fPIC -fvisibility=hidden -shared $< -o $@ -ldl \
		-Wl,-soname,$(@F).0,-z,defs,-z,nodelete

build/test/vulkan-probe: tests/vulkan/c/probe.c
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(WARNINGS) $(VULKAN_FLAGS) -D_GNU_SOURCE -o $@ $< -ldl

.PHONY: vulkan-builds bench-vulkan

# For a make that began before the tool was there.
test test-quick test-frameworks: vulkan-builds
vulkan-builds: test-builds
	tests/lab/fetch vulkan && $(MAKE) $(VULKAN_BUILDS) || [ $$? = 77 ]

bench-vulkan: vulkan-builds ## Measure what the Vulkan layer adds to an allocation
	$(GO) test -run '^$$' -bench . -benchtime 1x ./tests/vulkan
