/* Created contexts, and each thread's stack of them. */
#include "work.h"

enum { STACK_DEPTH = 64 };

PER_THREAD struct context *current_context;
PER_THREAD struct green *current_green;
static __thread CUcontext below[STACK_DEPTH];
static __thread unsigned depth;

/* A green context is its own handle as a CUcontext too. */
static CUcontext current_handle(void)
{
	return current_green ? (CUcontext)current_green : current_context;
}

static CUresult check_handle(CUcontext handle)
{
	struct green *green = (struct green *)handle;

	if (object_is(handle, KIND_GREEN))
		REQUIRE(green == current_green || !green->is_current, INVALID_CONTEXT);
	else
		REQUIRE(object_is(handle, KIND_CONTEXT), INVALID_CONTEXT);
	return CUDA_SUCCESS;
}

static void make_current(CUcontext handle)
{
	if (current_green)
		current_green->is_current = false;
	current_green = object_is(handle, KIND_GREEN) ? (struct green *)handle : NULL;
	current_context = current_green ? current_green->primary : handle;
	if (current_green)
		current_green->is_current = true;
}

static void push(CUcontext handle)
{
	/* Programs create contexts without popping them, so a full stack forgets its bottom. */
	if (depth == STACK_DEPTH)
		memmove(below, below + 1, --depth * sizeof(void *));
	if (current_context)
		below[depth++] = current_handle();
	make_current(handle);
}

static void pop(void)
{
	make_current(depth ? below[--depth] : NULL);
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
	TRY(check_handle(context));
	push(context);
	return CUDA_SUCCESS;
}

API cuCtxPopCurrent_v2(CUcontext *out)
{
	ENTER();
	REQUIRE(current_context, INVALID_CONTEXT);
	if (out)
		*out = current_handle();
	pop();
	return CUDA_SUCCESS;
}

SAME_AS(cuCtxPushCurrent_v2, cuCtxPushCurrent, (context), CUcontext context)
SAME_AS(cuCtxPopCurrent_v2, cuCtxPopCurrent, (out), CUcontext *out)

API cuCtxSetCurrent(CUcontext context)
{
	ENTER();
	if (context) {
		TRY(check_handle(context));
		make_current(context);
	} else {
		pop();
	}
	return CUDA_SUCCESS;
}

/* The next calls take no lock, and so are as cheap as the real ones. */
API cuCtxGetCurrent(CUcontext *out)
{
	REQUIRE(LOAD(driver_ready), NOT_INITIALIZED);
	REQUIRE(out, INVALID_VALUE);
	*out = current_handle();
	return CUDA_SUCCESS;
}

static CUresult inspect(struct context **context, const void *out)
{
	REQUIRE(LOAD(driver_ready), NOT_INITIALIZED);
	REQUIRE(out, INVALID_VALUE);
	*context = *context ? *context : current_context;
	if (object_is(*context, KIND_GREEN))
		*context = ((struct green *)*context)->primary;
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
