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
TIDY_FLAGS += -D_GNU_SOURCE= -I$(INTERCEPT) -I$(INTERCEPT_OBJ) -DSHARE_FOLDER='"$$ORIGIN"' -DPARKING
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

# An empty library whose soname is the real one's path. Linking against it makes
# that path our dependency, where the real soname would name ourselves.
$(INTERCEPT_OBJ)/%.anchor:
	@mkdir -p $(@D)
	$(CC) -shared -x c /dev/null -o $@ -Wl,-soname,'$(share_folder_$(*D))/driver/$(*F).so'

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
		$$(filter %.c %.s,$$^) -Wl,-soname,$$(@F),--no-as-needed $$(filter %.anchor,$$^) \
		$$($(5)) -o $$@
	$(INTERCEPT_OBJ)/link-only $$@
endef

# $(call intercept_libraries,OUTPUT FOLDER,VARIANT,VARIABLE WITH MORE FLAGS)
intercept_libraries = $(eval $(call intercept_library,$(1),$(2),libcuda,cuda,$(3))) \
	$(eval $(call intercept_library,$(1)-parking,$(2),libcuda,parking,$(3))) \
	$(eval $(call intercept_library,$(1),$(2),libnvidia-ml,nvml,$(3)))

$(call intercept_libraries,$(LIBEXEC)/container,container,INTERCEPT_RELEASE)
$(call intercept_libraries,$(LIBEXEC)/host,host,INTERCEPT_RELEASE)
