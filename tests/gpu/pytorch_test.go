package gpu_test

import (
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
)

func unpackForPyTorch(t *testing.T) bundle {
	t.Helper()
	tool := lab.Frameworks(t)
	b := unpack(t)
	b.python = tool + "/bin/python"
	// A check that kept these would get another allocator, and no cache.
	b.env = []string{"TRITON_PTXAS_PATH=" + tool + "/bin/ptxas", "PYTORCH_ALLOC_CONF=backend:none", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"}
	return b
}

func TestEveryPyTorchCheckRunsAsFarAsKernelsThatComputeNothingAllow(t *testing.T) {
	t.Parallel()
	for _, groups := range []string{
		"stand_in.pytorch pytorch throttled",
		"borrowing.pytorch borrowing.cache borrowing.expandable_cache borrowing.async_cache parking.first_calls parking.pytorch",
		"step_time",
	} {
		t.Run(groups, func(t *testing.T) {
			t.Parallel()
			results, _ := unpackForPyTorch(t).run(append(strings.Fields(groups), "--no-results")...)
			for name, result := range results {
				switch name {
				case "pytorch.nccl": // NCCL has NVIDIA's runtime linked into it.
					result.want(t, "failed", "not for want of memory")
				case "step_time.pytorch": // Its verdict is a timing, which is no matter for a test.
					if len(result.Answers) != 1 || strings.Contains(strings.Join(result.Reasons, ""), "capped") {
						t.Errorf("it came to no figure: %q", result.Reasons)
					}
				default:
					result.want(t, "passed", "")
				}
			}
		})
	}
}

func TestPyTorchChecksFailOnWrongResultsAndSkipWithNoCompiler(t *testing.T) {
	t.Parallel()
	b := unpackForPyTorch(t)
	b.env = nil
	results, _ := b.run("stand_in.pytorch", "pytorch.compiled")
	results["stand_in.pytorch"].want(t, "failed", "the loss went from")
	results["pytorch.compiled"].want(t, "skipped", "needs ptxas")
	b.env = []string{"CC=missing"}
	results, _ = b.run("throttled.compiled")
	results["throttled.compiled"].want(t, "skipped", "needs a C compiler")
}
