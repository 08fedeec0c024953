# The simulated driver. build/bin/simgpu copies its libraries from build/simgpu.

SIMGPU := tests/simgpu
SIMGPU_CFLAGS := -std=gnu11 -D_GNU_SOURCE -O2 -g $(WARNINGS)
SIMGPU_HEADERS := $(wildcard $(SIMGPU)/*.h $(SIMGPU)/*/*.h $(SIMGPU)/*/*.def)
SIMGPU_LIBS := build/simgpu/libcuda.so build/simgpu/libnvidia-ml.so
simgpu_objects = $(patsubst $(SIMGPU)/%.c,build/simgpu/obj/%.o,$(wildcard $(addprefix $(SIMGPU)/,$(1))))

PRODUCT += $(BIN)/simgpu

build/simgpu/obj/%.o: $(SIMGPU)/%.c $(SIMGPU_HEADERS)
	@mkdir -p $(@D)
	$(CC) $(SIMGPU_CFLAGS) -fPIC -fvisibility=hidden -include $(SIMGPU)/link/glibc.h -c $< -o $@

# As in NVIDIA's own, libcuda's calls to itself stay inside it, and NVML's can be interposed.
build/simgpu/libcuda.so: SIMGPU_BINDING := -Wl,-Bsymbolic
build/simgpu/libcuda.so: $(call simgpu_objects,cuda/*.c link/*.c timeline.c)
build/simgpu/libnvidia-ml.so: $(call simgpu_objects,nvml/*.c link/*.c)
$(SIMGPU_LIBS):
	$(CC) -shared $^ -o $@.$$$$ -Wl,-soname,$(@F).1,-z,defs,-z,nodelete $(SIMGPU_BINDING) \
		-Wl,--no-as-needed -l:libdl.so.2 -l:libpthread.so.0 && mv $@.$$$$ $@

$(BIN)/simgpu: $(SIMGPU_LIBS) $(SIMGPU_HEADERS) $(SIMGPU)/timeline.c go.mod \
		$(filter-out %_test.go,$(wildcard $(SIMGPU)/*.go $(SIMGPU)/cmd/simgpu/*.go))
	CGO_ENABLED=1 $(GO) build -o $@ ./$(SIMGPU)/cmd/simgpu
	@touch $@
