/* A device's primary context, whose handle is the same for the process's whole life. */
#include "work.h"

static CUresult find(CUdevice ordinal, struct device **out)
{
	TRY(device_get(ordinal, out));
	if (!(*out)->primary) {
		(*out)->primary = object_new(KIND_CONTEXT, sizeof(struct context), NULL);
		(*out)->primary->device = *out;
	}
	return CUDA_SUCCESS;
}

#define ENTER_PRIMARY(ordinal)                                                                     \
	struct device *device;                                                                     \
	ENTER();                                                                                   \
	TRY(find(ordinal, &device));                                                               \
	struct context *context = device->primary

API cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice ordinal)
{
	ENTER_PRIMARY(ordinal);
	REQUIRE(out, INVALID_VALUE);
	if (!context->id)
		TRY(context_start(context, device));
	device->retains++;
	*out = context;
	return CUDA_SUCCESS;
}

API cuDevicePrimaryCtxRelease_v2(CUdevice ordinal)
{
	ENTER_PRIMARY(ordinal);
	if (device->retains == 1)
		queue_wait(mark_of(context, context->queue.tail));
	REQUIRE(device->retains, INVALID_CONTEXT);
	if (!--device->retains)
		context_stop(context);
	return CUDA_SUCCESS;
}

/* A reset does not release: whoever retained the context still has to. */
API cuDevicePrimaryCtxReset_v2(CUdevice ordinal)
{
	ENTER_PRIMARY(ordinal);
	queue_wait(mark_of(context, context->queue.tail));
	context_stop(context);
	return CUDA_SUCCESS;
}

API cuDevicePrimaryCtxSetFlags_v2(CUdevice ordinal, unsigned flags)
{
	ENTER_PRIMARY(ordinal);
	context->flags = flags;
	return CUDA_SUCCESS;
}

API cuDevicePrimaryCtxGetState(CUdevice ordinal, unsigned *flags, int *active)
{
	ENTER_PRIMARY(ordinal);
	REQUIRE(flags && active, INVALID_VALUE);
	*flags = context->flags;
	*active = context->id != 0;
	return CUDA_SUCCESS;
}

SAME_AS(cuDevicePrimaryCtxRelease_v2, cuDevicePrimaryCtxRelease, (ordinal), CUdevice ordinal)
SAME_AS(cuDevicePrimaryCtxReset_v2, cuDevicePrimaryCtxReset, (ordinal), CUdevice ordinal)
SAME_AS(cuDevicePrimaryCtxSetFlags_v2, cuDevicePrimaryCtxSetFlags, (ordinal, flags),
        CUdevice ordinal, unsigned flags)
