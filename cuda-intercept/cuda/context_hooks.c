/* A context is admitted like an allocation, and its end frees what it held. */
#include "cuda/compute/streams.h"
#include "cuda/driver/devices.h"
#include "cuda/memory/contexts.h"
#include "cuda/memory/stack.h"
#include "page.h"

/* NOLINTBEGIN(bugprone-macro-parentheses): arguments brings its own. */
#define CREATE(name, primary, arguments, ...)                                                      \
	CUresult name(__VA_ARGS__)                                                                 \
	{                                                                                          \
		struct change change;                                                              \
		CUresult result = context_making(&change, device, primary);                        \
		if (result != CUDA_SUCCESS)                                                        \
			return result;                                                             \
		return context_made(&change, driver.name arguments, out);                          \
	}
/* NOLINTEND(bugprone-macro-parentheses) */

CREATE(cuCtxCreate, false, (out, flags, device), CUcontext *out, unsigned flags, CUdevice device)
CREATE(cuCtxCreate_v2, false, (out, flags, device), CUcontext *out, unsigned flags, CUdevice device)
CREATE(cuCtxCreate_v3, false, (out, affinities, count, flags, device), CUcontext *out,
       CUexecAffinityParam *affinities, int count, unsigned flags, CUdevice device)
CREATE(cuCtxCreate_v4, false, (out, params, flags, device), CUcontext *out,
       CUctxCreateParams *params, unsigned flags, CUdevice device)
CREATE(cuDevicePrimaryCtxRetain, true, (out, device), CUcontext *out, CUdevice device)

/* A green context retains the primary one. */
CUresult cuGreenCtxCreate(CUgreenCtx *out, CUdevResourceDesc resources, CUdevice device,
                          unsigned flags)
{
	struct change change;
	CUresult result = context_making(&change, device, true);

	if (result != CUDA_SUCCESS)
		return result;
	return context_made(&change, driver.cuGreenCtxCreate(out, resources, device, flags), NULL);
}

/* Throttling lets go of a context's streams while it may end. `ended` must follow, if `known`. */
static bool ending(const struct change *change, bool known)
{
	if (known)
		throttle_context_ending(change->gpu, change->context);
	return known;
}

static void ended(struct change *change, CUcontext context, enum fate fate)
{
	throttle_context_ended(change->gpu, change->context, fate != SURVIVED);
	if (fate != SURVIVED)
		stack_forget_context(change->gpu, change->context);
	context_ended(change, context, fate);
}

static CUresult destroy(CUresult (*real)(CUcontext), CUcontext context)
{
	struct change change;

	if (!ending(&change, context_ending(&change, context)))
		return real(context);

	CUresult result = real(context);

	ended(&change, context, result == CUDA_SUCCESS ? DESTROYED : SURVIVED);
	return result;
}

HOOK(cuCtxDestroy, destroy(real, context), CUcontext context)
HOOK(cuCtxDestroy_v2, destroy(real, context), CUcontext context)

/* The context must be current, and stays so unless this was its last user. */
CUresult cuCtxDetach(CUcontext context)
{
	struct change change;
	CUcontext current = context;

	if (!ending(&change, context_ending(&change, context)))
		return driver.cuCtxDetach(context);

	CUresult result = driver.cuCtxDetach(context);

	if (result == CUDA_SUCCESS)
		driver.cuCtxGetCurrent(&current);
	ended(&change, context, current == context ? SURVIVED : DESTROYED);
	return result;
}

/* The runtime holds references that we never see, so the driver is asked what became of it. */
static CUresult let_go(CUresult (*real)(CUdevice), CUdevice device, enum fate if_active)
{
	struct change change;
	unsigned gpu;

	if (device_find(device, &gpu) != CUDA_SUCCESS ||
	    !ending(&change, primary_ending(&change, gpu)))
		return real(device);

	CUresult result = real(device);

	if (result != CUDA_SUCCESS)
		ended(&change, NULL, SURVIVED);
	else
		ended(&change, NULL, primary_is_active(gpu) ? if_active : DESTROYED);
	return result;
}

HOOK(cuDevicePrimaryCtxRelease, let_go(real, device, SURVIVED), CUdevice device)
HOOK(cuDevicePrimaryCtxRelease_v2, let_go(real, device, SURVIVED), CUdevice device)
HOOK(cuDevicePrimaryCtxReset, let_go(real, device, EMPTIED), CUdevice device)
HOOK(cuDevicePrimaryCtxReset_v2, let_go(real, device, EMPTIED), CUdevice device)

/* It releases the primary context of a device that it does not name. */
CUresult cuGreenCtxDestroy(CUgreenCtx context)
{
	struct change changes[PAGE_MAX_GPUS];
	unsigned count = 0;

	throttle_forget_streams();
	for (unsigned gpu = 0; gpu < PAGE_MAX_GPUS; gpu++)
		count += ending(&changes[count], primary_ending(&changes[count], gpu));

	CUresult result = driver.cuGreenCtxDestroy(context);

	for (struct change *change = changes; change < changes + count; change++)
		ended(change, NULL, primary_is_active(change->gpu) ? SURVIVED : DESTROYED);
	return result;
}
