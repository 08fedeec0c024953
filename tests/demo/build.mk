TEST_BUILDS += build/test/demo

.PHONY: demo demo-prerequisites

build/test/demo: FORCE
	$(GO) build -o $@ ./tests/demo

demo-prerequisites: prerequisites
	@tests/prerequisites root

# The tools are fetched first, so that they belong to the user and not to root.
demo: demo-prerequisites installed $(BIN)/simgpu build/test/probe build/test/demo ## Run two containers on one card, real or simulated; uses sudo
	tests/lab/fetch runc busybox docker-26 || tests/lab/fetch runc busybox docker-ubuntu
	$(if $(filter 0,$(shell id -u)),,sudo )build/test/demo
