#include "cuda/devices.h"

#include "common/say.h"
#include "common/share.h"

/* By GPU: its ordinal plus one, once it has been found. */
static unsigned ordinals[PAGE_MAX_GPUS];

AFTER_FORK(forget_ordinals)
{
	for (unsigned gpu = 0; gpu < PAGE_MAX_GPUS; gpu++)
		ordinals[gpu] = 0;
}

__attribute__((cold)) static CUresult look_up(CUdevice device, unsigned *gpu)
{
	CUuuid uuid;

	if (!share_open())
		return CUDA_ERROR_NOT_PERMITTED;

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

CUresult device_of_stream(CUstream stream, CUdevice *device)
{
	CUcontext current = NULL;
	CUcontext owner;

	/* Drivers before 12.8 tell a stream's device only through its context. */
	if (driver.cuStreamGetCtx(stream, &owner) != CUDA_SUCCESS ||
	    (driver.cuCtxGetCurrent(&current) == CUDA_SUCCESS && owner == current) ||
	    driver.cuCtxPushCurrent_v2(owner) != CUDA_SUCCESS)
		return driver.cuCtxGetDevice(device);

	CUresult result = driver.cuCtxGetDevice(device);

	driver.cuCtxPopCurrent_v2(&owner);
	return result;
}
