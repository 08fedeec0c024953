#include "cuda/launch.h"

#include "cuda/pace.h"

struct launch_routes launch_routes;

#define CONNECT(name, ...) launch_routes.name = driver.name;
void launch_connect(void)
{
	LAUNCHES(CONNECT)
}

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
#define PACED(name, arguments, ...)                                                                \
	static CUresult paced_##name(__VA_ARGS__)                                                  \
	{                                                                                          \
		struct track *track = pace_enter(STREAM_OF_##name);                                \
		return pace_leave(track, ROUTE(name) arguments);                                   \
	}
STREAM_LAUNCHES(PACED)

static CUresult paced_cuLaunchCooperativeKernelMultiDevice(CUDA_LAUNCH_PARAMS *list, unsigned count,
                                                           unsigned flags)
{
	unsigned parts = list ? count : 0;

	for (unsigned i = 0; i < parts; i++)
		pace_enter_part(list[i].hStream);

	CUresult result = ROUTE(cuLaunchCooperativeKernelMultiDevice)(list, count, flags);

	for (unsigned i = 0; i < parts; i++)
		pace_leave_part(list[i].hStream);
	return result;
}

#define LIST(name, ...) .name = paced_##name,
static const struct launch_routes paced_routes = {LAUNCHES(LIST)};
static const struct launch_routes *const by_pacing[] = {&launch_routes, &paced_routes};

/* An index, because with a branch the compiler copies every argument on the stack. */
#define HOOK(name, arguments, ...)                                                                 \
	CUresult name(__VA_ARGS__)                                                                 \
	{                                                                                          \
		return __atomic_load_n(&by_pacing[pace_is_on()]->name, __ATOMIC_RELAXED)           \
		    arguments;                                                                     \
	}
/* NOLINTEND(bugprone-macro-parentheses) */
LAUNCHES(HOOK)
