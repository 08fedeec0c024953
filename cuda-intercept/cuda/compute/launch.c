/* The hooks of every call that starts work on a GPU. */
#include "cuda/compute/throttle.h"
#include "cuda/memory/stack.h"
#include "page.h"

#define ROUTE(name) __atomic_load_n(&launch_routes.name, __ATOMIC_RELAXED)

/* The stream that each route launches on. */
#define CONFIGURED (config ? config->hStream : NULL)
#define STREAM_OF_cuLaunchKernel stream
#define STREAM_OF_cuLaunchKernel_ptsz per_thread(stream)
#define STREAM_OF_cuLaunchKernelEx CONFIGURED
#define STREAM_OF_cuLaunchKernelEx_ptsz per_thread(CONFIGURED)
#define STREAM_OF_cuLaunchCooperativeKernel stream
#define STREAM_OF_cuLaunchCooperativeKernel_ptsz per_thread(stream)
#define STREAM_OF_cuGraphLaunch stream
#define STREAM_OF_cuGraphLaunch_ptsz per_thread(stream)
#define STREAM_OF_cuLaunch NULL
#define STREAM_OF_cuLaunchGrid NULL
#define STREAM_OF_cuLaunchGridAsync stream

/* NOLINTBEGIN(bugprone-macro-parentheses): arguments brings its own. */
#define THROTTLED(name, arguments, ...)                                                            \
	static CUresult throttled_##name(__VA_ARGS__)                                              \
	{                                                                                          \
		struct stream_timer *timer = throttle_enter(STREAM_OF_##name);                     \
		return throttle_leave(timer, ROUTE(name) arguments);                               \
	}
KERNEL_LAUNCHES(THROTTLED)
GRAPH_LAUNCHES(THROTTLED)

static CUresult throttled_cuLaunchCooperativeKernelMultiDevice(CUDA_LAUNCH_PARAMS *list,
                                                               unsigned count, unsigned flags)
{
	unsigned parts = list ? count : 0;

	for (unsigned i = 0; i < parts; i++)
		throttle_enter_part(list[i].hStream);

	CUresult result = ROUTE(cuLaunchCooperativeKernelMultiDevice)(list, count, flags);

	for (unsigned i = 0; i < parts; i++)
		throttle_leave_part(list[i].hStream);
	return result;
}

#define LIST_THROTTLED(name, ...) .name = throttled_##name,
static const struct launch_routes throttled_routes = {LAUNCHES(LIST_THROTTLED)};

/* A captured launch only adds a node, and its graph is checked later. */
static CUresult admit_stack(struct stack_growth *growth, CUfunction kernel, CUstream stream)
{
	uint64_t need = stack_need(kernel, stream);

	return stack_begin(growth, need && stream_is_live(stream) ? need : 0, stream);
}

#define NEXT(name) (throttle_is_on() ? throttled_##name : ROUTE(name))

#define CHECKED(name, arguments, ...)                                                              \
	static CUresult checked_##name(__VA_ARGS__)                                                \
	{                                                                                          \
		struct stack_growth growth;                                                        \
		CUresult result = admit_stack(&growth, f, STREAM_OF_##name);                       \
		return result ? result : stack_end(&growth, true, NEXT(name) arguments);           \
	}
KERNEL_LAUNCHES(CHECKED)

#define LIST_CHECKED(name, ...) .name = checked_##name,
static const struct launch_routes checked_routes = {KERNEL_LAUNCHES(LIST_CHECKED)};

/* By whether the kernel's stack is known to be small, and whether launches are throttled. */
static const struct launch_routes *const routes[2][2] = {{&checked_routes, &checked_routes},
                                                         {&launch_routes, &throttled_routes}};

/* An index, because with a branch the compiler copies every argument on the stack. */
#define ROUTED(name, small, arguments, ...)                                                        \
	CUresult name(__VA_ARGS__)                                                                 \
	{                                                                                          \
		return __atomic_load_n(&routes[small][throttle_is_on()]->name, __ATOMIC_RELAXED)   \
		    arguments;                                                                     \
	}
/* NOLINTEND(bugprone-macro-parentheses) */
#define KERNEL_HOOK(name, ...) ROUTED(name, stack_is_small(f), __VA_ARGS__)
#define GRAPH_HOOK(name, ...) ROUTED(name, true, __VA_ARGS__)
KERNEL_LAUNCHES(KERNEL_HOOK)
GRAPH_LAUNCHES(GRAPH_HOOK)

CUresult cuLaunchCooperativeKernelMultiDevice(CUDA_LAUNCH_PARAMS *list, unsigned count,
                                              unsigned flags)
{
	/* Each part is on a device of its own, and the driver refuses a list that is not. */
	struct stack_growth growths[PAGE_MAX_GPUS];
	CUresult result = CUDA_SUCCESS;
	unsigned begun = 0;

	while (list && begun < least(count, PAGE_MAX_GPUS) && result == CUDA_SUCCESS) {
		result = admit_stack(&growths[begun], list[begun].function, list[begun].hStream);
		begun += result == CUDA_SUCCESS;
	}
	if (result == CUDA_SUCCESS)
		result = NEXT(cuLaunchCooperativeKernelMultiDevice)(list, count, flags);
	while (begun)
		stack_end(&growths[--begun], true, result);
	return result;
}
