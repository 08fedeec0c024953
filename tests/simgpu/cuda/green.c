/* Green contexts. Their share of the SMs makes no difference to how long a kernel runs. */
#include "work.h"

enum { RESOURCE_SM = 1, GREEN_DEFAULT_STREAM = 1 };

typedef struct {
	int type;
	unsigned char padding[92];
	unsigned sms;
	unsigned char rest[44];
} CUdevResource;

API cuDeviceGetDevResource(CUdevice ordinal, CUdevResource *out, int type)
{
	struct device *device;

	ENTER();
	REQUIRE(out && type == RESOURCE_SM, INVALID_VALUE);
	TRY(device_get(ordinal, &device));
	*out = (CUdevResource){RESOURCE_SM, .sms = device_sms(device)};
	return CUDA_SUCCESS;
}

API cuDevSmResourceSplitByCount(CUdevResource *groups, unsigned *count, const CUdevResource *whole,
                                CUdevResource *rest, unsigned flags UNUSED, unsigned least)
{
	REQUIRE(count && whole && least <= whole->sms, INVALID_VALUE);

	unsigned each = greater(least, 1), sms = whole->sms;

	if (!groups || *count > sms / each)
		*count = sms / each;
	for (unsigned i = 0; groups && i < *count; i++)
		groups[i] = (CUdevResource){RESOURCE_SM, .sms = each};
	if (rest)
		*rest = (CUdevResource){RESOURCE_SM, .sms = sms - *count * each};
	return CUDA_SUCCESS;
}

API cuDevResourceGenerateDesc(const void **out, const CUdevResource *resources, unsigned count)
{
	REQUIRE(out && resources && count, INVALID_VALUE);
	*out = devices; /* any address will do */
	return CUDA_SUCCESS;
}

API cuGreenCtxCreate(CUgreenCtx *out, const void *description, CUdevice ordinal, unsigned flags)
{
	CUcontext primary;

	REQUIRE(out && description && flags == GREEN_DEFAULT_STREAM, INVALID_VALUE);
	TRY(cuDevicePrimaryCtxRetain(&primary, ordinal));
	ENTER();
	*out = object_new(KIND_GREEN, sizeof(**out), NULL);
	(*out)->primary = primary;
	return CUDA_SUCCESS;
}

static CUresult forget(CUgreenCtx green, CUdevice *ordinal)
{
	ENTER();
	REQUIRE(object_is(green, KIND_GREEN), INVALID_CONTEXT);
	*ordinal = (CUdevice)(green->primary->device - devices);
	object_free(green);
	return CUDA_SUCCESS;
}

API cuGreenCtxDestroy(CUgreenCtx green)
{
	CUdevice ordinal;

	TRY(forget(green, &ordinal));
	return cuDevicePrimaryCtxRelease_v2(ordinal);
}

API cuCtxFromGreenCtx(CUcontext *out, CUgreenCtx green)
{
	ENTER();
	REQUIRE(out && object_is(green, KIND_GREEN), INVALID_VALUE);
	*out = (CUcontext)green;
	return CUDA_SUCCESS;
}

API cuGreenCtxStreamCreate(CUstream *out, CUgreenCtx green, unsigned flags, int priority)
{
	ENTER();
	REQUIRE(out && object_is(green, KIND_GREEN) && flags == CU_STREAM_NON_BLOCKING,
	        INVALID_VALUE);
	*out = object_new(KIND_STREAM, sizeof(**out), green->primary);
	(*out)->flags = flags;
	(*out)->priority = priority;
	(*out)->green = green;
	return CUDA_SUCCESS;
}
