/* What the simulator's own calls cost. Each line is nanoseconds of this thread's CPU, and a name.
 */
#include <time.h>

#include "scenario.h"

enum { CALLS = 200000, MOST_LIVE = 100000 };

static double cpu_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

#define MEASURE(name, statement)                                                                   \
	do {                                                                                       \
		double start = cpu_ns();                                                           \
		for (int i = 0; i < CALLS; i++)                                                    \
			(void)(statement);                                                         \
		printf("%.1f %s\n", (cpu_ns() - start) / CALLS, name);                             \
	} while (0)

static void alloc_and_free(size_t size)
{
	CUdeviceptr address;

	if (cuMemAlloc(&address, size) || cuMemFree(address))
		abort();
}

SCENARIO(peer_measures_calls)
{
	CUfunction f = kernel("any");
	CUevent event = record(NULL);
	void *params[] = {&(uint64_t){0}};

	MEASURE("launch", cuLaunchKernel(f, 1, 1, 1, 1, 1, 1, 0, NULL, params, NULL));
	MEASURE("event", cuEventRecord(event, NULL) + cuEventQuery(event));
	alloc(KIB);
	MEASURE("small-pair-1-live", alloc_and_free(KIB));
	MEASURE("large-pair-1-live", alloc_and_free(2 * MIB));
	for (int i = 1; i < MOST_LIVE; i++)
		alloc(KIB);
	MEASURE("small-pair-100000-live", alloc_and_free(KIB));
	MEASURE("large-pair-100000-live", alloc_and_free(2 * MIB));
}
