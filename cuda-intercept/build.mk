# Our libcuda.so.1 and libnvidia-ml.so.1, each built twice: container/ finds its
# share in /.gpu-shared, and host/ in the folder that it was loaded from. Beside each
# is a folder like host-parking/, with the libcuda.so.1 for tenants that may be parked.

# The compiler for a tool that the build runs, when CC makes code for another machine.
BUILD_CC ?= cc

INTERCEPT := cuda-intercept
INTERCEPT_OBJ := build/obj/intercept
INTERCEPT_LIBS := $(foreach variant,container host,\
	$(LIBEXEC)/$(variant)/libcuda.so.1 $(LIBEXEC)/$(variant)/libnvidia-ml.so.1 \
	$(LIBEXEC)/$(variant)-parking/libcuda.so.1)

PRODUCT += $(INTERCEPT_LIBS)
TIDY_FLAGS += -D_GNU_SOURCE= -I$(INTERCEPT) -I$(INTERCEPT_OBJ) -DSHARE_FOLDER='"$$ORIGIN"' -DDRIVER_FILE='"%s.so"' -DPARKING
lint-c: $(INTERCEPT_OBJ)/unhooked.h

.PHONY: intercept
intercept: $(INTERCEPT_LIBS)

# nodelete, because a process's slot and tables must outlast dlclose.
INTERCEPT_FLAGS := -std=gnu11 -D_GNU_SOURCE -I$(INTERCEPT) $(WARNINGS) -fPIC -fvisibility=hidden \
	-shared -Wl,-Bsymbolic,-z,nodelete,-z,separate-code,-z,relro,-z,now,-z,noexecstack

# glibc before 2.34 keeps these functions in libdl and libpthread. Linked against
# stand-ins, they get no version, and are found wherever a glibc keeps them.
moved_from_libdl.so.2 := dladdr1 dlerror dlinfo dlopen dlsym dlvsym
moved_from_libpthread.so.0 := pthread_create pthread_key_create pthread_mutex_trylock pthread_once \
	pthread_setspecific pthread_sigmask
INTERCEPT_STUBS := $(INTERCEPT_OBJ)/libdl.so.2.stub $(INTERCEPT_OBJ)/libpthread.so.0.stub
INTERCEPT_RELEASE := -flto -flto-partition=one -Wl,-z,defs $(INTERCEPT_STUBS)

$(INTERCEPT_OBJ)/%.stub: $(INTERCEPT)/build.mk
	@mkdir -p $(@D)
	printf 'void %s(void) {}\n' $(moved_from_$*) | $(CC) -shared -fPIC -x c - -o $@ -Wl,-soname,$*

share_folder_container := /.gpu-shared
share_folder_host := $$ORIGIN

# $(call driver_file,VARIANT,STEM) is the real library's path in the share's folder.
driver_file = $(subst STEM,$(2),$(or $(driver_file_$(1)),driver/STEM.so))

# An empty library whose soname is the real one's path. Linking against it makes
# that path our dependency, where the real soname would name ourselves.
$(INTERCEPT_OBJ)/%.anchor:
	@mkdir -p $(@D)
	$(CC) -shared -x c /dev/null -o $@ -Wl,-soname,'$(addsuffix /,$(share_folder_$(*D)))$(call driver_file,$(*D),$(*F))'

# A function with no code for each name that we do not hook: see tools/link-only.c.
$(INTERCEPT_OBJ)/%.s: $(INTERCEPT)/%/unhooked.txt
	@mkdir -p $(@D)
	awk '/^[a-z]/ { printf ".globl %s\n.type %s, %%function\n%s:\n", $$1, $$1, $$1 }' $< >$@

$(INTERCEPT_OBJ)/unhooked.h: $(INTERCEPT)/cuda/unhooked.txt
	@mkdir -p $(@D)
	awk 'BEGIN { printf "#define UNHOOKED(X)" } /^[a-z]/ { printf " X(%s)", $$1 } END { print "" }' $< >$@

$(INTERCEPT_OBJ)/link-only: $(INTERCEPT)/tools/link-only.c
	@mkdir -p $(@D)
	$(BUILD_CC) $(WARNINGS) -o $@ $<

intercept_sources = $(wildcard $(INTERCEPT)/*.h $(INTERCEPT)/common/* $(INTERCEPT)/$(1)/*.* $(INTERCEPT)/$(1)/*/*)
sources_nvml := $(call intercept_sources,nvml) $(INTERCEPT_OBJ)/nvml.s
sources_cuda := $(filter-out $(INTERCEPT)/cuda/parking/%,$(call intercept_sources,cuda)) $(INTERCEPT_OBJ)/cuda.s
sources_parking := $(call intercept_sources,cuda) $(INTERCEPT_OBJ)/unhooked.h
flags_parking := -DPARKING -I$(INTERCEPT_OBJ)

# $(call intercept_library,OUTPUT FOLDER,VARIANT,NAME,SOURCES,VARIABLE WITH MORE FLAGS)
define intercept_library
$(1)/$(3).so.1: $(sources_$(4)) $(INTERCEPT_OBJ)/$(2)/$(3).anchor $(INTERCEPT_OBJ)/link-only \
		$(INTERCEPT_STUBS) $(INTERCEPT)/build.mk
	@mkdir -p $$(@D)
	$$(CC) $$(CFLAGS) $(INTERCEPT_FLAGS) $(flags_$(4)) -DSHARE_FOLDER='"$$(share_folder_$(2))"' \
		-DDRIVER_FILE='"$(call driver_file,$(2),%s)"' $$(flags_$(2)) $$(filter %.c %.s,$$^) -Wl,-soname,$$(@F),--no-as-needed $$(filter %.anchor,$$^) \
		$$($(5)) -o $$@
	$(INTERCEPT_OBJ)/link-only $$@
endef

# $(call intercept_libraries,OUTPUT FOLDER,VARIANT,VARIABLE WITH MORE FLAGS)
intercept_libraries = $(eval $(call intercept_library,$(1),$(2),libcuda,cuda,$(3))) \
	$(eval $(call intercept_library,$(1)-parking,$(2),libcuda,parking,$(3))) \
	$(eval $(call intercept_library,$(1),$(2),libnvidia-ml,nvml,$(3)))

$(call intercept_libraries,$(LIBEXEC)/container,container,INTERCEPT_RELEASE)
$(call intercept_libraries,$(LIBEXEC)/host,host,INTERCEPT_RELEASE)

# system/ is what `setup host` puts in the loader's cache. It has no share's folder, and finds the
# real library by a name of our own, among the links that setup makes to the places where a driver may be.
HOST_DIR := /etc/gpu-shared/host
SYSTEM := $(LIBEXEC)/system
driver_file_system := STEM.so.nvidia
flags_system := -DJOINS -Wl,--disable-new-dtags $(foreach place,0 1 2 3,-Wl,-rpath,$(HOST_DIR)/$(place))

# Apptainer copies the first file that `ldconfig -p` lists under each name, and nothing else. Those in
# a glibc-hwcaps folder come first, and the loader passes over a folder whose name it does not know.
# So Apptainer takes this build as libcuda.so.1, and the real library, which it needs, as libcuda.so.
COPIED := $(SYSTEM)/glibc-hwcaps/copied
share_folder_copied := $$ORIGIN
driver_file_copied := STEM.so
flags_copied := -DJOINS

$(eval $(call intercept_library,$(SYSTEM),system,libcuda,cuda,INTERCEPT_RELEASE))
$(eval $(call intercept_library,$(SYSTEM),system,libnvidia-ml,nvml,INTERCEPT_RELEASE))
$(eval $(call intercept_library,$(COPIED),copied,libcuda,cuda,INTERCEPT_RELEASE))
$(eval $(call intercept_library,$(COPIED),copied,libnvidia-ml,nvml,INTERCEPT_RELEASE))

SYSTEM_LIBS := $(foreach folder,$(SYSTEM) $(COPIED),$(foreach name,libcuda libnvidia-ml,$(folder)/$(name).so.1 $(folder)/$(name).so))
PRODUCT += $(SYSTEM_LIBS)
intercept: $(SYSTEM_LIBS)

$(filter %.so,$(SYSTEM_LIBS)): %: | %.1
	ln -sf $(if $(findstring $(COPIED),$@),$(HOST_DIR)/0/$(@F).nvidia,$(@F).1) $@

# The Vulkan layer is the same everywhere: it leaves the share to the libcuda.so.1 that it loads.
VULKAN_LAYER := $(SYSTEM)/libVkLayer_gpu_shared.so
PRODUCT += $(VULKAN_LAYER)
intercept: $(VULKAN_LAYER)

$(VULKAN_LAYER): $(call intercept_sources,vulkan) $(INTERCEPT_STUBS) $(INTERCEPT)/build.mk
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(INTERCEPT_FLAGS) $(filter $(INTERCEPT)/vulkan/%.c %/say.c %/table.c,$^) \
		-Wl,-soname,$(@F),--no-as-needed $(INTERCEPT_RELEASE) -o $@
