/* The ways into the library: by the loader, and by cuGetProcAddress. */
#include "cuda/driver/driver.h"

#include "common/share.h"

#include <string.h>

struct driver driver;
struct launch_routes launch_routes;

#define BIND_HOOKED(name, ...) {#name, &driver.name, (function)(name)},
#define BIND_CALLED(name, ...) {#name, &driver.name, NULL},
static const struct binding bindings[] = {HOOKED(BIND_HOOKED) HOOKED_NEWER(BIND_HOOKED)
                                              LAUNCHES(BIND_HOOKED) CALLED(BIND_CALLED)};

static CUresult missing(void)
{
	return CUDA_ERROR_NOT_SUPPORTED;
}

#define CONNECT(name, ...) launch_routes.name = driver.name;
__attribute__((constructor)) static void bind_driver(void)
{
	loader_bind("driver/libcuda.so", bindings, COUNT_OF(bindings), (function)missing);
	LAUNCHES(CONNECT)
}

CUresult cuInit(unsigned flags)
{
	return share_open() ? driver.cuInit(flags) : CUDA_ERROR_NOT_PERMITTED;
}

/*
 * The driver picks the variant for the version and the stream flag, and answers
 * with one of its exports. So the address tells which hook stands for it.
 */
static CUresult swap_for_hook(CUresult result, void **address)
{
	if (result != CUDA_SUCCESS)
		return result;
	for (size_t i = 0; i < COUNT_OF(bindings) && bindings[i].hook; i++) {
		if (memcmp(address, bindings[i].real, sizeof(*address)) == 0) {
			*address = bindings[i].hook;
			break;
		}
	}
	return result;
}

CUresult cuGetProcAddress(const char *name, void **address, int version, uint64_t flags)
{
	return swap_for_hook(driver.cuGetProcAddress(name, address, version, flags), address);
}

CUresult cuGetProcAddress_v2(const char *name, void **address, int version, uint64_t flags,
                             CUdriverProcAddressQueryResult *status)
{
	return swap_for_hook(driver.cuGetProcAddress_v2(name, address, version, flags, status),
	                     address);
}
