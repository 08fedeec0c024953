PRODUCT += $(BIN)/gpu-shared-kubelet

$(BIN)/gpu-shared-kubelet: FORCE
	CGO_ENABLED=0 $(GO_BUILD) -o $@ ./cmd/$(@F)
