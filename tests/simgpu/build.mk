# The simulated driver. build/bin/simgpu copies its libraries from build/simgpu.

SIMGPU := tests/simgpu
SIMGPU_CFLAGS := -std=gnu11 -D_GNU_SOURCE -O2 -g $(WARNINGS)
SIMGPU_HEADERS := $(wildcard $(SIMGPU)/*.h $(SIMGPU)/*/*.h $(SIMGPU)/*/*.def)
SIMGPU_LIBS := build/simgpu/libcuda.so build/simgpu/libnvidia-ml.so
simgpu_objects = $(patsubst $(SIMGPU)/%.c,build/simgpu/obj/%.o,$(wildcard $(addprefix $(SIMGPU)/,$(1))))

PRODUCT += $(BIN)/simgpu

build/simgpu/obj/%.o: $(SIMGPU)/%.c $(SIMGPU_HEADERS)
	@mkdir -p $(@D)
	$(CC) $(SIMGPU_CFLAGS) -fPIC -fvisibility=hidden -c $< -o $@

# Before glibc 2.34 these functions were outside libc. Linking against stand-ins for their old homes
# leaves them without a version, so that the libraries load on glibc 2.17 and on every later one.
SIMGPU_STUBS := build/simgpu/obj/libdl.so.2 build/simgpu/obj/libpthread.so.0
$(SIMGPU_STUBS):
	@mkdir -p $(@D)
	printf 'void %s(void) {}\n' dladdr pthread_create pthread_detach | \
		$(CC) -shared -nostdlib -w -x c - -Wl,-soname,$(@F) -o $@

# As in NVIDIA's own, libcuda's calls to itself stay inside it, and NVML's can be interposed.
build/simgpu/libcuda.so: SIMGPU_BINDING := -Wl,-Bsymbolic
build/simgpu/libcuda.so: $(call simgpu_objects,cuda/*.c link/*.c timeline.c)
build/simgpu/libnvidia-ml.so: $(call simgpu_objects,nvml/*.c link/*.c)
$(SIMGPU_LIBS): $(SIMGPU_STUBS)
	$(CC) -shared -Wl,--no-as-needed $^ -o $@.$$$$ -Wl,-soname,$(@F).1,-z,defs,-z,nodelete \
		$(SIMGPU_BINDING) && mv $@.$$$$ $@

$(BIN)/simgpu: $(SIMGPU_LIBS) $(SIMGPU_HEADERS) $(SIMGPU)/timeline.c go.mod \
		$(filter-out %_test.go,$(wildcard $(SIMGPU)/*.go $(SIMGPU)/cmd/simgpu/*.go))
	CGO_ENABLED=1 $(GO) build -o $@ ./$(SIMGPU)/cmd/simgpu
	@touch $@

# The scenarios in testdata/ are written against NVIDIA's own header.
TIDY_FLAGS += -D_GNU_SOURCE= -idirafter build/tools/cuda-13/targets/x86_64-linux/include
lint-c: simgpu-headers
.PHONY: simgpu-headers
simgpu-headers:
	@tests/lab/fetch cuda-13 cuda-12 vulkan

# The double of the CUDA runtime lives in the tool that it serves. Fetching that builds it, and this
# keeps it up to date.
SIMGPU_RUNTIME := build/tools/pytorch/lib/libcudart.so.12
TEST_BUILDS += $(if $(wildcard build/tools/pytorch/.fetched),$(SIMGPU_RUNTIME))
$(SIMGPU_RUNTIME): $(wildcard $(SIMGPU)/runtime/*)
	$(SIMGPU)/runtime/install build/tools/pytorch
