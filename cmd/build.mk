# Go knows best what is out of date, so these targets always ask it.

GO_BUILD = $(GO) build -ldflags '-s -w -X gpu-shared.io/gpu-shared/internal/layout.Version=$(VERSION)'
GO_STATIC := $(addprefix $(BIN)/,gpu-shared-runtime gpu-shared-hook containerd-shim-gpu-shared-v2)

PRODUCT += $(BIN)/gpu-shared $(GO_STATIC) $(LIBEXEC)/nvidia-cdi-hook

# It looks users up through NSS, which an osusergo tag in GOFLAGS would turn off.
$(BIN)/gpu-shared: FORCE
	$(GO_BUILD) -tags '' -o $@ ./cmd/$(@F)

$(GO_STATIC): FORCE
	CGO_ENABLED=0 $(GO_BUILD) -tags no_grpc -o $@ ./cmd/$(@F)

# Off PATH, where it would change how dockerd treats --gpus.
$(LIBEXEC)/nvidia-cdi-hook: go.mod
	$(GO) build -ldflags '-s -w' -o $@ github.com/NVIDIA/nvidia-container-toolkit/cmd/nvidia-cdi-hook

# Docker runs the runtime named nvidia by this name: see setup/docker.go.
PRODUCT += $(LIBEXEC)/nvidia-container-runtime
installed: $(LIBEXEC)/nvidia-container-runtime

$(LIBEXEC)/nvidia-container-runtime: | $(BIN)/gpu-shared-runtime $(LIBEXEC)/nvidia-cdi-hook
	ln -sf ../../bin/gpu-shared-runtime $@
