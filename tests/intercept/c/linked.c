/* Calls the driver by linked symbols, as the code that Triton compiles at run time does. */
#include <stdint.h>
#include <stdio.h>

int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuMemAlloc_v2(uint64_t *address, size_t bytes);
int cuDriverGetVersion(int *version);
int nvmlInit_v2(void);

/* Prints the driver's version, and the results of NVML's start and of two allocations. */
int main(void)
{
	int (*volatile by_address)(int *) = cuDriverGetVersion;
	void *context = NULL;
	uint64_t address;
	int version = 0;

	by_address(&version);
	cuInit(0);
	cuDevicePrimaryCtxRetain(&context, 0);
	cuCtxSetCurrent(context);
	printf("%d %d", version > 0, nvmlInit_v2());
	printf(" %d", cuMemAlloc_v2(&address, 600 << 20));
	printf(" %d\n", cuMemAlloc_v2(&address, 600 << 20));
	return 0;
}
