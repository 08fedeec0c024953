TEST_BUILDS += build/test/race/gpu-shared

build/test/race/gpu-shared: FORCE
	$(GO) build -race -o $@ ./cmd/gpu-shared
