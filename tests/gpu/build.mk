PYTHON ?= python3

GPU_CHECKS := build/gpu-shared-checks
GPU_BUNDLE := $(GPU_CHECKS).tar.gz
GPU_BUNDLE_SOURCES := tests/gpu/run.py $(wildcard tests/gpu/harness/*.py tests/gpu/checks/*.py)
GPU_BUNDLE_BUILT := $(BIN)/gpu-shared build/test/load $(EXEC_LIBS) $(VULKAN_LAYER) \
	$(LIBEXEC)/host/libcuda.so.1 $(LIBEXEC)/host/libnvidia-ml.so.1 $(LIBEXEC)/host-parking/libcuda.so.1

TEST_BUILDS += $(GPU_BUNDLE)

.PHONY: test-gpu gpu-bundle

# The folders are prerequisites so that a deleted check leaves the bundle.
$(GPU_BUNDLE): $(GPU_BUNDLE_BUILT) $(GPU_BUNDLE_SOURCES) tests/gpu/checks tests/gpu/harness docs/real-card.md
	rm -rf $(GPU_CHECKS)
	mkdir -p $(GPU_CHECKS)
	cd build && cp --parents $(GPU_BUNDLE_BUILT:build/%=%) ../$(GPU_CHECKS)
	cd tests/gpu && cp --parents $(GPU_BUNDLE_SOURCES:tests/gpu/%=%) ../../$(GPU_CHECKS)
	cp docs/real-card.md $(GPU_CHECKS)/README.md
	tar -C build --owner=0 --group=0 -czf $@ $(notdir $(GPU_CHECKS))

gpu-bundle: $(GPU_BUNDLE) ## Pack the checks for a real card, to run on a machine without Go

test-gpu: $(GPU_BUNDLE) ## Run the checks for a real card; ARGS goes to tests/gpu/run.py
	$(PYTHON) -B $(GPU_CHECKS)/run.py $(ARGS)
