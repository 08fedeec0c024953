/* Created contexts, and each thread's stack of them. */
#include "work.h"

enum { STACK_DEPTH = 64 };

PER_THREAD struct context *current_context;
static __thread struct context *below[STACK_DEPTH];
static __thread unsigned depth;

static void push(struct context *context)
{
	/* Programs create contexts without popping them, so a full stack forgets its bottom. */
	if (depth == STACK_DEPTH)
		memmove(below, below + 1, --depth * sizeof(void *));
	if (current_context)
		below[depth++] = current_context;
	current_context = context;
}

static void pop(void)
{
	current_context = depth ? below[--depth] : NULL;
}

API cuCtxCreate_v2(CUcontext *out, unsigned flags, CUdevice ordinal)
{
	struct device *device;

	ENTER();
	REQUIRE(out, INVALID_VALUE);
	TRY(device_get(ordinal, &device));

	struct context *context = object_new(KIND_CONTEXT, sizeof(*context), NULL);
	CUresult result = context_start(context, device);

	if (result) {
		object_free(context);
		return result;
	}
	context->flags = flags;
	push(*out = context);
	return CUDA_SUCCESS;
}

SAME_AS(cuCtxCreate_v2, cuCtxCreate, (out, flags, ordinal), CUcontext *out, unsigned flags,
        CUdevice ordinal)
SAME_AS(cuCtxCreate_v2, cuCtxCreate_v3, (out, flags, ordinal), CUcontext *out,
        void *affinity UNUSED, int count UNUSED, unsigned flags, CUdevice ordinal)
SAME_AS(cuCtxCreate_v2, cuCtxCreate_v4, (out, flags, ordinal), CUcontext *out, void *params UNUSED,
        unsigned flags, CUdevice ordinal)

API cuCtxDestroy_v2(CUcontext context)
{
	ENTER();
	REQUIRE(context, INVALID_VALUE);
	REQUIRE(object_is(context, KIND_CONTEXT) && context != context->device->primary,
	        INVALID_CONTEXT);

	struct mark end = mark_of(context, context->queue.tail);

	queue_wait(end);
	REQUIRE(context->id == end.id, INVALID_CONTEXT);
	context_stop(context);
	object_free(context);
	if (current_context == context)
		pop();
	return CUDA_SUCCESS;
}

SAME_AS(cuCtxDestroy_v2, cuCtxDestroy, (context), CUcontext context)
SAME_AS(cuCtxDestroy_v2, cuCtxDetach, (context), CUcontext context)

API cuCtxPushCurrent_v2(CUcontext context)
{
	ENTER();
	REQUIRE(object_is(context, KIND_CONTEXT), INVALID_CONTEXT);
	push(context);
	return CUDA_SUCCESS;
}

API cuCtxPopCurrent_v2(CUcontext *out)
{
	ENTER();
	REQUIRE(current_context, INVALID_CONTEXT);
	if (out)
		*out = current_context;
	pop();
	return CUDA_SUCCESS;
}

SAME_AS(cuCtxPushCurrent_v2, cuCtxPushCurrent, (context), CUcontext context)
SAME_AS(cuCtxPopCurrent_v2, cuCtxPopCurrent, (out), CUcontext *out)

API cuCtxSetCurrent(CUcontext context)
{
	ENTER();
	REQUIRE(!context || object_is(context, KIND_CONTEXT), INVALID_CONTEXT);
	if (context)
		current_context = context;
	else
		pop();
	return CUDA_SUCCESS;
}

/* The next calls take no lock, and so are as cheap as the real ones. */
API cuCtxGetCurrent(CUcontext *out)
{
	REQUIRE(LOAD(driver_ready), NOT_INITIALIZED);
	REQUIRE(out, INVALID_VALUE);
	*out = current_context;
	return CUDA_SUCCESS;
}

static CUresult inspect(struct context **context, const void *out)
{
	REQUIRE(LOAD(driver_ready), NOT_INITIALIZED);
	REQUIRE(out, INVALID_VALUE);
	*context = *context ? *context : current_context;
	return context_check(*context);
}

API cuCtxGetDevice_v2(CUdevice *out, CUcontext context)
{
	TRY(inspect(&context, out));
	*out = (CUdevice)(context->device - devices);
	return CUDA_SUCCESS;
}

SAME_AS(cuCtxGetDevice_v2, cuCtxGetDevice, (out, NULL), CUdevice *out)

API cuCtxGetId(CUcontext context, uint64_t *out)
{
	TRY(inspect(&context, out));
	*out = context->id;
	return CUDA_SUCCESS;
}

API cuCtxGetApiVersion(CUcontext context, unsigned *out)
{
	TRY(inspect(&context, out));
	*out = 3020;
	return CUDA_SUCCESS;
}

API cuCtxGetFlags(unsigned *out)
{
	struct context *context = NULL;

	TRY(inspect(&context, out));
	*out = context->flags;
	return CUDA_SUCCESS;
}
