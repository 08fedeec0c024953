#include "cuda/launch.h"

struct launch_routes launch_routes;

#define CONNECT(name, ...) launch_routes.name = driver.name;
void launch_connect(void)
{
	LAUNCHES(CONNECT)
}

/* NOLINTBEGIN(bugprone-macro-parentheses): arguments brings its own. */
#define HOOK(name, arguments, ...)                                                                 \
	CUresult name(__VA_ARGS__)                                                                 \
	{                                                                                          \
		return __atomic_load_n(&launch_routes.name, __ATOMIC_RELAXED) arguments;           \
	}
/* NOLINTEND(bugprone-macro-parentheses) */
LAUNCHES(HOOK)
