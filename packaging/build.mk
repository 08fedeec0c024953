PREFIX ?= /usr/local
ARCHES ?= amd64 arm64
# A package must name one. Whoever publishes the packages gives their own.
MAINTAINER ?= gpu-shared <gpu-shared@example.invalid>

NOTICES := $(dir $(BIN))THIRD-PARTY-NOTICES
PRODUCT += $(NOTICES)

# The programs of a package are built by a compiler that has glibc 2.28 and no later one.
# Its built-in specs lack the search path that conda's would write into them.
triple_amd64 := x86_64-conda-linux-gnu
triple_arm64 := aarch64-conda-linux-gnu

.PHONY: installed install uninstall packages

$(NOTICES): $(addprefix $(BIN)/,gpu-shared gpu-shared-runtime gpu-shared-hook containerd-shim-gpu-shared-v2) $(LIBEXEC)/nvidia-cdi-hook
	packaging/notices $^ >$@

installed: $(NOTICES) intercept

# Under sudo it builds nothing: root may have no Go, and would own the results.
install: $(if $(SUDO_USER),,installed) ## Install under PREFIX (/usr/local); DESTDIR stages it elsewhere
	packaging/install build '$(PREFIX)' '$(DESTDIR)'

uninstall: ## Undo `gpu-shared setup`, and remove what `make install` put under PREFIX
	packaging/uninstall '$(PREFIX)' '$(DESTDIR)'

packages: $(addprefix packages-,$(ARCHES)) ## Build the deb and rpm packages in build/packages/ARCH

# This machine's own gpu-shared writes the man pages.
packages-%: $(BIN)/gpu-shared FORCE
	tests/lab/fetch nfpm gcc-$*
	GOARCH=$* CGO_ENABLED=1 GOFLAGS=-trimpath $(MAKE) installed VERSION='$(VERSION)' \
		CC='$(CURDIR)/build/tools/gcc-$*/bin/$(triple_$*)-gcc -specs=builtin.specs' CFLAGS='-O2 -s' \
		BIN=build/release/$*/bin LIBEXEC=build/release/$*/libexec/gpu-shared INTERCEPT_OBJ=build/release/$*/obj
	packaging/check-glibc 2.28 build/release/$*/bin build/release/$*/libexec
	rm -rf build/packages/$*
	MAINTAINER='$(MAINTAINER)' packaging/package build/release/$* $* '$(VERSION)' build/packages/$* deb rpm
