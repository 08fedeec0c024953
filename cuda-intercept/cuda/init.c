/* The ways into the library: by the loader, and by cuGetProcAddress. */
#include "common/join.h"
#include "common/say.h"
#include "common/share.h"
#include "cuda/driver/driver.h"
#include "cuda/driver/visible.h"

#include <stdlib.h>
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

static CUresult start_in_share(unsigned flags)
{
	CUresult result = visible_init(flags);

	if (result == CUDA_ERROR_NO_DEVICE && !share.is_bare)
		explain_no_device();
	return result;
}

/* A program that no exec covers gets a share of the GPUs that CUDA then shows it. */
static CUresult start_and_join(unsigned flags)
{
	const int64_t restart_time = 3000 * MILLISECOND;
	uint8_t uuids[PAGE_MAX_GPUS][16];
	unsigned count = 0;
	CUdevice device;
	enum answer answer = join(NULL, 0, is_under_exec() ? restart_time : 0);

	if (answer != NO_SHARE)
		return answer == JOINED ? start_in_share(flags) : CUDA_ERROR_NOT_PERMITTED;

	CUresult result = driver.cuInit(flags);

	if (result != CUDA_SUCCESS)
		return result;
	while (count < PAGE_MAX_GPUS && driver.cuDeviceGet(&device, (int)count) == CUDA_SUCCESS &&
	       driver.cuDeviceGetUuid((CUuuid *)uuids[count], device) == CUDA_SUCCESS)
		count++;
	answer = join(uuids, count, restart_time);
	if (answer == JOINED || (answer == NO_SHARE && share_make_bare(uuids, count)))
		return CUDA_SUCCESS;
	return CUDA_ERROR_NOT_PERMITTED;
}

static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;

ZERO_AFTER_FORK(starting)

CUresult cuInit(unsigned flags)
{
	CUresult result = CUDA_ERROR_NOT_PERMITTED;

	pthread_mutex_lock(&starting);
	if (share_open())
		result = start_in_share(flags);
	else if (JOINS)
		result = start_and_join(flags);
	pthread_mutex_unlock(&starting);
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
