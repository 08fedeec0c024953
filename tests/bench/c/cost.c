/*
 * Measures one thing through whichever libcuda.so.1 it finds, and prints a number.
 *
 *   cost launch                  CPU ns for a launch
 *   cost pair BYTES LIVE ORDER   CPU ns for a free and an allocation, with LIVE held;
 *                                ORDER is which one is freed: newest, oldest or random
 *   cost async                   CPU ns for a stream-ordered allocation and its free
 *   cost heap BYTES LIVE         heap bytes for each live allocation
 *   cost start                   CPU ns for dlopen, 450 look-ups and cuInit
 *   cost idle                    holds a context and a buffer until its input is closed
 *   cost nothing                 CPU ns that the process has taken to reach main
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <malloc.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* The best of many short batches is what the work costs when nothing disturbs it. */
enum { BATCH_NS = 500000, BATCHES = 40, LOOK_UPS = 450, MIB = 1 << 20 };

typedef int (*function)();

static void *library;
static function allocate, release, launch, allocate_async, release_async;
static void *kernel;

static struct {
	uint64_t *addresses;
	size_t bytes, count, next;
	char order;
} live;

static double cpu_ns(void)
{
	struct timespec time;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
	return (double)time.tv_sec * 1e9 + (double)time.tv_nsec;
}

static void must(int result)
{
	if (result)
		errx(1, "a CUDA call gave %d", result);
}

static function find(const char *name)
{
	if (!library)
		library = dlopen("libcuda.so.1", RTLD_NOW);

	void *address = library ? dlsym(library, name) : NULL;

	if (!address)
		errx(1, "%s", dlerror());
	return (function)address;
}

static void make_context(void)
{
	void *context;

	must(find("cuInit")(0));
	must(find("cuDevicePrimaryCtxRetain")(&context, 0));
	must(find("cuCtxSetCurrent")(context));
	allocate = find("cuMemAlloc_v2");
	release = find("cuMemFree_v2");
}

static double best(void (*work)(size_t times))
{
	double least = 1e18;
	size_t times = 1;

	for (int batches = 0; batches < BATCHES;) {
		double start = cpu_ns();

		work(times);

		double took = cpu_ns() - start;

		if (took < BATCH_NS && !batches) {
			times *= 2;
			continue;
		}
		batches++;
		if (took / (double)times < least)
			least = took / (double)times;
	}
	return least;
}

static void launches(size_t times)
{
	uint64_t duration = 0;
	void *parameters[] = {&duration};

	while (times--)
		must(launch(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, parameters, NULL));
}

static void pairs(size_t times)
{
	static uint64_t dice = 1;

	while (times--) {
		if (live.order == 'r') {
			dice = dice * 6364136223846793005U + 1442695040888963407U;
			live.next = (dice >> 32) * live.count >> 32;
		} else if (live.order == 'o' && ++live.next == live.count) {
			live.next = 0;
		}
		must(release(live.addresses[live.next]));
		must(allocate(&live.addresses[live.next], live.bytes));
	}
}

static void async_pairs(size_t times)
{
	uint64_t address;

	while (times--) {
		must(allocate_async(&address, (size_t)MIB, NULL));
		must(release_async(address, NULL));
	}
}

static double heap(void)
{
	struct mallinfo2 info = mallinfo2();

	return (double)(info.uordblks + info.hblkhd);
}

/* Returns the heap that each allocation took. */
static double hold(const char *bytes, const char *count)
{
	make_context();
	live.bytes = strtoull(bytes, NULL, 0);
	live.count = strtoull(count, NULL, 0);
	live.next = live.count - 1;
	live.addresses = calloc(live.count, sizeof(*live.addresses));

	double before = heap();

	for (size_t i = 0; i < live.count; i++)
		must(allocate(&live.addresses[i], live.bytes));
	return (heap() - before) / (double)live.count;
}

/* None of these names is hooked, which is the slowest case for us. */
static double start(void)
{
	static const char *const names[] = {"cuDeviceGet", "cuEventCreate", "cuStreamCreate"};
	double before = cpu_ns();
	function look_up = find("cuGetProcAddress_v2");
	void *address;
	int status;

	for (int i = 0; i < LOOK_UPS; i++)
		must(look_up(names[i % 3], &address, 12000, (uint64_t)0, &status));
	must(find("cuInit")(0));
	return cpu_ns() - before;
}

static double measure(int argc, char **argv)
{
	const char *what = argc > 1 ? argv[1] : "";
	void *module;

	if (!strcmp(what, "nothing"))
		return cpu_ns();
	if (!strcmp(what, "start"))
		return start();
	if (!strcmp(what, "heap") && argc == 4)
		return hold(argv[2], argv[3]);
	if (!strcmp(what, "idle"))
		return hold("2097152", "1");
	if (!strcmp(what, "pair") && argc == 5) {
		hold(argv[2], argv[3]);
		live.order = argv[4][0];
		return best(pairs);
	}
	make_context();
	if (!strcmp(what, "async")) {
		allocate_async = find("cuMemAllocAsync");
		release_async = find("cuMemFreeAsync");
		return best(async_pairs);
	}
	if (strcmp(what, "launch") != 0)
		errx(2, "no such measurement; the head of cost.c lists them");
	must(find("cuModuleLoadData")(&module, "any"));
	must(find("cuModuleGetFunction")(&kernel, module, "any"));
	launch = find("cuLaunchKernel");
	return best(launches);
}

int main(int argc, char **argv)
{
	printf("%f\n", measure(argc, argv));
	(void)fflush(stdout);
	while (getchar() != EOF)
		;
	return 0;
}
