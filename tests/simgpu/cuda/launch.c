/* Every route by which a kernel is launched. */
#include "work.h"

#define LONGEST ((uint64_t)1 << 60)

enum { EXTRA_BUFFER = 1 };

/* How long a kernel runs whose first argument is an address, as a compiler's kernels' is. */
enum { POINTER_NS = 5000 };

/*
 * A kernel's first argument is how long it runs. simgpu_meet has three more, all uint64 too: the
 * flag that it raises when it starts, the flag that it then spins on, and the value for both.
 */
CUresult kernel_work(struct function *function, void **params, void **extra, struct work *out)
{
	uint64_t args[4] = {0};

	REQUIRE(object_is(function, KIND_FUNCTION), INVALID_HANDLE);
	REQUIRE(!params || !extra, INVALID_VALUE);

	size_t count = function->meets ? COUNT(args) : 1;

	for (size_t i = 0; params && i < count && params[i]; i++)
		memcpy(&args[i], params[i], sizeof(args[i]));
	for (; extra && *extra; extra += 2)
		if ((uintptr_t)extra[0] == EXTRA_BUFFER)
			memcpy(args, extra[1], count * sizeof(args[0]));
	REQUIRE(args[1] < MAX_FLAGS && args[2] < MAX_FLAGS && args[3] <= UINT32_MAX, INVALID_VALUE);
	if (allocation_around(args[0]))
		args[0] = POINTER_NS;
	out->type = NODE_KERNEL;
	out->kernel.function = function;
	out->kernel.op = (struct op){.ns = args[0] < LONGEST ? args[0] : LONGEST,
	                             .kernels = 1,
	                             .mine = args[1],
	                             .theirs = args[2],
	                             .step = args[3]};
	return CUDA_SUCCESS;
}

static __attribute__((noinline)) CUresult queue_kernel(CUfunction function, CUstream handle,
                                                       void **params, void **extra)
{
	struct stream *stream;
	struct work work;

	ENTER();
	TRY(stream_use(handle, &stream));
	TRY(kernel_work(function, params, extra, &work));
	TRY(function_load(function, stream->object.context));
	if (!stream->capture)
		TRY(context_grow_stack(stream->object.context, function->local_bytes));
	return stream_submit(stream, &work);
}

static inline CUresult launch(CUfunction function, bool has_threads, CUstream handle, void **params,
                              void **extra)
{
	const struct context *context = current_context;

	REQUIRE(has_threads, INVALID_VALUE);
	/* On an instant node, a kernel that is loaded and not being captured leaves no trace. */
	if (context && driver_ready && node->instant && !capture_count &&
	    object_is(function, KIND_FUNCTION) && context->id &&
	    function->loaded_in == context->id && !function->local_bytes)
		return CUDA_SUCCESS;
	return queue_kernel(function, handle, params, extra);
}

#define SHAPE                                                                                      \
	unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,              \
	    unsigned shared_bytes UNUSED
#define SHAPE_ARGS gx, gy, gz, bx, by, bz, shared_bytes

STREAM_API(cuLaunchKernel, (function, SHAPE_ARGS, handle, params, extra), CUfunction function,
           SHAPE, CUstream handle, void **params, void **extra)
{
	return launch(function, gx && gy && gz && bx && by && bz, handle, params, extra);
}

STREAM_API(cuLaunchCooperativeKernel, (function, SHAPE_ARGS, handle, params), CUfunction function,
           SHAPE, CUstream handle, void **params)
{
	return launch(function, gx && gy && gz && bx && by && bz, handle, params, NULL);
}

static bool all_set(const unsigned *grid, const unsigned *block)
{
	return grid[0] && grid[1] && grid[2] && block[0] && block[1] && block[2];
}

static CUresult launch_with(const CUlaunchConfig *config, CUstream standard, CUfunction function,
                            void **params, void **extra)
{
	REQUIRE(config, INVALID_VALUE);
	return launch(function, all_set(config->grid, config->block),
	              config->stream ? config->stream : standard, params, extra);
}

SAME_AS(launch_with, cuLaunchKernelEx, (config, NULL, function, params, extra),
        const CUlaunchConfig *config, CUfunction function, void **params, void **extra)
SAME_AS(launch_with, cuLaunchKernelEx_ptsz, (config, CU_STREAM_PER_THREAD, function, params, extra),
        const CUlaunchConfig *config, CUfunction function, void **params, void **extra)

API cuLaunchCooperativeKernelMultiDevice(const CUDA_LAUNCH_PARAMS *list, unsigned count,
                                         unsigned flags UNUSED)
{
	REQUIRE(list && count, INVALID_VALUE);
	for (unsigned i = 0; i < count; i++)
		REQUIRE(object_is(list[i].stream, KIND_STREAM), INVALID_HANDLE);
	for (const CUDA_LAUNCH_PARAMS *one = list; one < list + count; one++)
		TRY(launch(one->function, all_set(one->grid, one->block), one->stream, one->params,
		           NULL));
	return CUDA_SUCCESS;
}

API cuParamSetv(CUfunction function, int offset, const void *value, unsigned size)
{
	ENTER();
	REQUIRE(object_is(function, KIND_FUNCTION), INVALID_HANDLE);
	REQUIRE(value && offset >= 0, INVALID_VALUE);
	for (size_t i = 0; i < size && offset + i < sizeof(function->old_args); i++)
		((char *)function->old_args)[offset + i] = ((const char *)value)[i];
	return CUDA_SUCCESS;
}

SAME_AS(cuParamSetv, cuParamSeti, (function, offset, &value, sizeof(value)), CUfunction function,
        int offset, unsigned value)

API cuLaunchGridAsync(CUfunction function, int width, int height, CUstream handle)
{
	REQUIRE(object_is(function, KIND_FUNCTION), INVALID_HANDLE);
	return launch(function, width > 0 && height > 0, handle, NULL,
	              (void *[]){(void *)EXTRA_BUFFER, function->old_args, NULL});
}

SAME_AS(cuLaunchGridAsync, cuLaunchGrid, (function, width, height, NULL), CUfunction function,
        int width, int height)
SAME_AS(cuLaunchGridAsync, cuLaunch, (function, 1, 1, NULL), CUfunction function)
