/* The ways into the library: by the loader, and by cuGetProcAddress. */
#include "cuda/driver/driver.h"

#include <string.h>

#define BIND_HOOKED(name, ...) {#name, &driver.name, (function)(name)},
#define BIND_CALLED(name, ...) {#name, &driver.name, NULL},
static const struct binding bindings[] = {HOOKED(BIND_HOOKED) HOOKED_NEWER(BIND_HOOKED)
                                              LAUNCHES(BIND_HOOKED) CALLED(BIND_CALLED)};

#define CONNECT(name, ...) launch_routes.name = driver.name;
__attribute__((constructor)) static void bind_driver(void)
{
	loader_bind("libcuda", bindings, COUNT_OF(bindings), (function)driver_missing);
	LAUNCHES(CONNECT)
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

HOOK(cuGetProcAddress, swap_for_hook(real(name, address, version, flags), address),
     const char *name, void **address, int version, uint64_t flags)
HOOK(cuGetProcAddress_v2, swap_for_hook(real(name, address, version, flags, status), address),
     const char *name, void **address, int version, uint64_t flags,
     CUdriverProcAddressQueryResult *status)
