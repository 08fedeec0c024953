/*
 * churn THREADS CALLS SEED [unmanaged]: makes that many mixed calls on each thread, double frees
 * among them, and frees all that it took. It writes "ready" when it has a context and
 * "done REFUSALS" at the end, and then lives until its input is closed.
 */
#include "cuda/driver/calls.h"
#include "cuda/driver/types.h"

#include <err.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define DECLARE(name, ...) CUresult name(__VA_ARGS__);
HOOKED(DECLARE)
CALLED(DECLARE)
CUresult cuMemAddressReserve(CUdeviceptr *, size_t, size_t, CUdeviceptr, unsigned long long);
CUresult cuStreamCreate(CUstream *, unsigned);

enum { MAX_THREADS = 64, PLACES = 8, BLOCK = 2 << 20, LARGEST = 8 * BLOCK };
static int unmanaged;

enum route { NONE, PLAIN, SMALL, MANAGED, PITCHED, ASYNC, ARRAY, MAPPED, ROUTES };

struct place {
	enum route route;
	size_t bytes;
	CUdeviceptr address;
	CUdeviceptr range; /* reserved for mappings */
	CUarray array;
};

static CUcontext context;
static unsigned long calls;
static unsigned long refusals;

/*
 * Another thread could be given an address between its two frees, so a double free
 * keeps the others from allocating.
 */
static pthread_rwlock_t allocating = PTHREAD_RWLOCK_INITIALIZER;

#define MUST(call) must(call, #call)
static void must(CUresult result, const char *call)
{
	if (result != CUDA_SUCCESS)
		errx(1, "%s gave %d", call, result);
}

static CUresult map(struct place *place)
{
	CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
	                                  .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
	CUmemGenericAllocationHandle handle;
	CUresult result = cuMemCreate(&handle, place->bytes, &properties, 0);

	if (result == CUDA_SUCCESS) {
		MUST(cuMemMap(place->range, place->bytes, 0, handle, 0));
		MUST(cuMemRelease(handle));
	}
	return result;
}

static CUresult allocate(struct place *place, CUstream stream)
{
	CUDA_ARRAY_DESCRIPTOR shape = {1024, place->bytes / 4096, CU_AD_FORMAT_FLOAT, 1};
	size_t pitch;

	switch (place->route) {
	case SMALL:
		return cuMemAlloc_v2(&place->address, place->bytes / 19);
	case MANAGED:
		return cuMemAllocManaged(&place->address, place->bytes / 5, 1);
	case PITCHED:
		return cuMemAllocPitch_v2(&place->address, &pitch, 1000, place->bytes / 3000, 4);
	case ASYNC:
		return cuMemAllocAsync(&place->address, place->bytes, stream);
	case ARRAY:
		return cuArrayCreate_v2(&place->array, &shape);
	case MAPPED:
		return map(place);
	default:
		return cuMemAlloc_v2(&place->address, place->bytes - 1);
	}
}

static void release(struct place *place, CUstream stream, int dice)
{
	if (place->route == ARRAY) {
		MUST(cuArrayDestroy(place->array));
	} else if (place->route == MAPPED) {
		MUST(cuMemUnmap(place->range, place->bytes));
	} else if (place->route == ASYNC || dice % 64 == 1) {
		MUST(cuMemFreeAsync(place->address, stream));
	} else if (dice % 64) {
		MUST(cuMemFree_v2(place->address));
	} else {
		pthread_rwlock_wrlock(&allocating);
		MUST(cuMemFree_v2(place->address));
		if (cuMemFree_v2(place->address) == CUDA_SUCCESS)
			errx(1, "a double free succeeded");
		pthread_rwlock_unlock(&allocating);
	}
	place->route = NONE;
}

static void step(struct place *place, CUstream stream, unsigned *seed)
{
	if (rand_r(seed) % 100 == 0)
		MUST(cuStreamSynchronize(stream));
	if (place->route) {
		release(place, stream, rand_r(seed));
		return;
	}
	place->route = PLAIN + rand_r(seed) % (ROUTES - PLAIN);
	if (unmanaged && place->route == MANAGED)
		place->route = PLAIN;
	place->bytes = (size_t)BLOCK * (1 + rand_r(seed) % (LARGEST / BLOCK));
	pthread_rwlock_rdlock(&allocating);
	CUresult result = allocate(place, stream);
	pthread_rwlock_unlock(&allocating);

	if (result == CUDA_ERROR_OUT_OF_MEMORY) {
		__atomic_fetch_add(&refusals, 1, __ATOMIC_RELAXED);
		place->route = NONE;
	} else {
		must(result, "an allocation");
	}
}

static void *churn(void *seed)
{
	struct place places[PLACES] = {0};
	CUstream stream;

	MUST(cuCtxPushCurrent_v2(context));
	MUST(cuStreamCreate(&stream, 1));
	for (int i = 0; i < PLACES; i++)
		MUST(cuMemAddressReserve(&places[i].range, LARGEST, 0, 0, 0));
	for (unsigned long i = 0; i < calls; i++)
		step(&places[rand_r(seed) % PLACES], stream, seed);
	for (int i = 0; i < PLACES; i++)
		if (places[i].route)
			release(&places[i], stream, 2);
	MUST(cuStreamSynchronize(stream));
	return NULL;
}

int main(int argc, char **argv)
{
	pthread_t threads[MAX_THREADS];
	unsigned seeds[MAX_THREADS];
	unsigned long count = argc >= 4 ? strtoul(argv[1], NULL, 0) : 0;

	if (!count || count > MAX_THREADS)
		errx(2, "usage: churn THREADS CALLS SEED [unmanaged]");
	unmanaged = argc > 4;
	calls = strtoul(argv[2], NULL, 0);
	(void)setvbuf(stdout, NULL, _IOLBF, 0);
	MUST(cuInit(0));
	MUST(cuDevicePrimaryCtxRetain(&context, 0));
	printf("ready\n");
	for (unsigned long i = 0; i < count; i++) {
		seeds[i] = strtoul(argv[3], NULL, 0) * MAX_THREADS + i;
		if (pthread_create(&threads[i], NULL, churn, &seeds[i]))
			errx(1, "cannot start a thread");
	}
	for (unsigned long i = 0; i < count; i++)
		pthread_join(threads[i], NULL);
	MUST(cuCtxPushCurrent_v2(context));
	MUST(cuCtxSynchronize());
	printf("done %lu\n", refusals);
	while (getchar() != EOF)
		;
	return 0;
}
