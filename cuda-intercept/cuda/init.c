/* The ways into the library: by the loader, and by cuGetProcAddress. */
#include "common/say.h"
#include "common/share.h"
#include "cuda/driver/driver.h"

#include <stdlib.h>
#include <string.h>

#define BIND_HOOKED(name, ...) {#name, &driver.name, (function)(name)},
#define BIND_CALLED(name, ...) {#name, &driver.name, NULL},
static const struct binding bindings[] = {HOOKED(BIND_HOOKED) HOOKED_NEWER(BIND_HOOKED)
                                              LAUNCHES(BIND_HOOKED) CALLED(BIND_CALLED)};

#define CONNECT(name, ...) launch_routes.name = driver.name;
__attribute__((constructor)) static void bind_driver(void)
{
	loader_bind("driver/libcuda.so", bindings, COUNT_OF(bindings), (function)driver_missing);
	LAUNCHES(CONNECT)
}

/* The usual cause is a script that names a GPU by its number on the host. */
static void explain_no_device(void)
{
	const char *list = getenv("CUDA_VISIBLE_DEVICES");
	char shown[64] = "";

	/* An empty list and -1 hide every GPU on purpose. */
	if (!list || !*list || *list == '-')
		return;
	for (size_t i = 0; list[i] && i < sizeof(shown) - 1; i++)
		shown[i] = (char)(list[i] >= ' ' && list[i] <= '~' ? list[i] : '?');
	SAY_ONCE("CUDA finds no GPU with CUDA_VISIBLE_DEVICES=\"%s\", though share %.15s has %u. "
	         "A container numbers its GPUs from 0, whatever their numbers on the host. "
	         "Leave the variable as it was when the container or `gpu-shared exec` started.",
	         shown, share.limits->share_id, share.gpu_count);
}

CUresult cuInit(unsigned flags)
{
	CUresult result = share_open() ? driver.cuInit(flags) : CUDA_ERROR_NOT_PERMITTED;

	if (result == CUDA_ERROR_NO_DEVICE)
		explain_no_device();
	return result;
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
