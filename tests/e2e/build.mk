TEST_BUILDS += build/test/nvidia-cdi-spec
BENCHES += bench-start

.PHONY: bench-start

build/test/nvidia-cdi-spec: tests/e2e/nvidia-cdi-spec/main.go go.mod
	$(GO) build -o $@ ./tests/e2e/nvidia-cdi-spec

bench-start: test-builds ## Measure what gpu-shared adds to the start of a container; needs root
	$(GO) test -run '^$$' -bench ContainerStart -benchtime 200x ./tests/e2e
