package doctor

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stddef.h>

struct trial {
	const char *failed; // the call that failed, or the loader's message if code is -1
	int code;
	size_t total;
	int small, large;
};

static int call(struct trial *t, void *cuda, const char *name, void *a, size_t b)
{
	int (*function)(void *, size_t) = dlsym(cuda, name);

	t->failed = function ? name : dlerror();
	return t->code = function ? function(a, b) : -1;
}

static struct trial start_cuda(void)
{
	struct trial t = { .code = -1 };
	void *cuda = dlopen("libcuda.so.1", RTLD_NOW);

	if (!cuda)
		t.failed = dlerror();
	else
		call(&t, cuda, "cuInit", NULL, 0);
	return t;
}

// One call, since a context belongs to a thread. Every argument is passed in an integer register.
static struct trial try_cuda(size_t small, size_t large)
{
	struct trial t = { .code = -1 };
	void *cuda = dlopen("libcuda.so.1", RTLD_NOW), *context;
	unsigned long long address;
	int device;

	if (!cuda)
		t.failed = dlerror();
	else if (!call(&t, cuda, "cuInit", NULL, 0) && !call(&t, cuda, "cuDeviceGet", &device, 0) &&
		 !call(&t, cuda, "cuDeviceTotalMem_v2", &t.total, device) &&
		 !call(&t, cuda, "cuDevicePrimaryCtxRetain", &context, device) &&
		 !call(&t, cuda, "cuCtxSetCurrent", context, 0)) {
		t.small = call(&t, cuda, "cuMemAlloc_v2", &address, small);
		t.large = call(&t, cuda, "cuMemAlloc_v2", &address, large);
		t.failed = NULL;
	}
	return t;
}
*/
import "C"

import (
	"fmt"

	"gpu-shared.io/gpu-shared/limiter/share"
)

func startCUDA() error {
	if t := C.start_cuda(); t.code != 0 {
		return fmt.Errorf("starting CUDA: %s gave %d", C.GoString(t.failed), t.code)
	}
	return nil
}

// Allocate checks that CUDA works in this process, and holds it to the trial's cap.
func Allocate() error {
	const outOfMemory = 2
	const bug = "report this as a bug, with the output of `gpu-shared doctor --json`"
	switch t := C.try_cuda(C.size_t(trialSize), C.size_t(trialCap)); {
	case t.code < 0 && t.failed != nil:
		return fmt.Errorf("loading CUDA: %s; install the driver's compute libraries again", C.GoString(t.failed))
	case t.failed != nil:
		return fmt.Errorf("%s gave CUDA error %d under a cap of %v", C.GoString(t.failed), t.code, trialCap)
	case share.Bytes(t.total) != trialCap:
		return fmt.Errorf("CUDA reports %v under a cap of %v; %s", share.Bytes(t.total), trialCap, bug)
	case t.small != 0:
		return fmt.Errorf("allocating %v under a cap of %v gave CUDA error %d", trialSize, trialCap, t.small)
	case t.large != outOfMemory:
		return fmt.Errorf("an allocation past the cap gave CUDA's result %d, and not out of memory; %s", t.large, bug)
	}
	return nil
}
