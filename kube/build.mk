PRODUCT += $(BIN)/gpu-shared-kubelet

$(BIN)/gpu-shared-kubelet: FORCE
	CGO_ENABLED=0 $(GO_BUILD) -o $@ ./cmd/$(@F)

IMAGE ?= localhost/gpu-shared:local
IMAGE_ARCH ?= amd64
IMAGE_BUILT = build/release/$(IMAGE_ARCH)

.PHONY: image

# It holds the packages' programs, since those run on any node's glibc.
image: packages-$(IMAGE_ARCH) ## Build the chart's image, named IMAGE, as build/gpu-shared-image.tar
	GOARCH=$(IMAGE_ARCH) CGO_ENABLED=0 $(GO_BUILD) -trimpath -o $(IMAGE_BUILT)/bin/ ./cmd/gpu-shared-kubelet
	packaging/notices $(IMAGE_BUILT)/bin/* $(IMAGE_BUILT)/libexec/gpu-shared/nvidia-cdi-hook >$(IMAGE_BUILT)/THIRD-PARTY-NOTICES
	packaging/helm/image $(IMAGE_BUILT) $(IMAGE_ARCH) '$(IMAGE)' build/gpu-shared-image.tar
