#include "cuda/driver/devices.h"

#include "common/say.h"
#include "common/share.h"

/* By GPU: its ordinal plus one, once it has been found. */
static unsigned ordinals[PAGE_MAX_GPUS];

ZERO_AFTER_FORK(ordinals)

__attribute__((cold)) static CUresult look_up(CUdevice device, unsigned *gpu)
{
	CUuuid uuid;

	if (!share_open())
		return JOINS ? CUDA_ERROR_NOT_INITIALIZED : CUDA_ERROR_NOT_PERMITTED;

	/* On a MIG partition the second call gives the partition's UUID, the first the card's. */
	if (driver.cuDeviceGetUuid_v2(&uuid, device) != CUDA_SUCCESS ||
	    !share_find_gpu((const uint8_t *)uuid.bytes, gpu)) {
		CUresult result = driver.cuDeviceGetUuid(&uuid, device);

		if (result != CUDA_SUCCESS)
			return result;
		if (!share_find_gpu((const uint8_t *)uuid.bytes, gpu))
			return CUDA_ERROR_NOT_PERMITTED;
	}
	STORE(ordinals[*gpu], (unsigned)device + 1);
	return CUDA_SUCCESS;
}

CUresult device_find(CUdevice device, unsigned *gpu)
{
	for (*gpu = 0; device >= 0 && *gpu < PAGE_MAX_GPUS; (*gpu)++)
		if (LOAD(ordinals[*gpu]) == (unsigned)device + 1)
			return CUDA_SUCCESS;
	return look_up(device, gpu);
}

CUresult device_admit(CUdevice device, unsigned *gpu)
{
	CUresult result = device_find(device, gpu);

	if (result == CUDA_ERROR_NOT_PERMITTED && share_open())
		SAY_ONCE("CUDA device %d is not part of share %.15s. Leave CUDA_VISIBLE_DEVICES as "
		         "it was set, or ask for more GPUs.",
		         device, share.limits->share_id);
	return result;
}

CUdevice device_of(unsigned gpu)
{
	return (CUdevice)LOAD(ordinals[gpu]) - 1;
}

bool primary_is_active(unsigned gpu)
{
	unsigned flags;
	int active = 0;

	driver.cuDevicePrimaryCtxGetState(device_of(gpu), &flags, &active);
	return active;
}

CUresult context_of_stream(CUstream stream, CUcontext *context, bool *green)
{
	CUgreenCtx part = NULL;
	CUresult result = driver.cuStreamGetCtx_v2(stream, context, &part);

	if (green)
		*green = part != NULL;
	return result == CUDA_ERROR_NOT_SUPPORTED ? driver.cuStreamGetCtx(stream, context) : result;
}

bool location_is_host(CUmemLocation location)
{
	return location.type == CU_MEM_LOCATION_TYPE_HOST ||
	       location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA ||
	       location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT;
}

CUdevice device_at(CUmemLocation location)
{
	/* From CUDA 13.4. The first byte of its id is the device, and the second a part of it. */
	const unsigned locality_domain = 6;

	if (location.type == locality_domain)
		return *(const uint8_t *)&location.id;
	return location.type == CU_MEM_LOCATION_TYPE_DEVICE ? location.id : -1;
}

CUresult location_admit(CUmemLocation location, unsigned *gpu)
{
	CUdevice device = device_at(location);
	CUresult result = device < 0 ? driver.cuCtxGetDevice(&device) : CUDA_SUCCESS;

	return result == CUDA_SUCCESS ? device_admit(device, gpu) : result;
}

CUresult device_of_stream(CUstream stream, CUdevice *device)
{
	CUcontext current = NULL;
	CUcontext owner;

	/* Drivers before 12.8 tell a stream's device only through its context. */
	if (context_of_stream(stream, &owner, NULL) != CUDA_SUCCESS ||
	    (driver.cuCtxGetCurrent(&current) == CUDA_SUCCESS && owner == current) ||
	    driver.cuCtxPushCurrent_v2(owner) != CUDA_SUCCESS)
		return driver.cuCtxGetDevice(device);

	CUresult result = driver.cuCtxGetDevice(device);

	driver.cuCtxPopCurrent_v2(&owner);
	return result;
}
