/* What a device says about itself. */
#include <stdio.h>

#include "driver.h"

enum { LAST_ATTRIBUTE = 148 };

#define ENTER_DEVICE(ordinal, out)                                                                 \
	struct device *device;                                                                     \
	ENTER();                                                                                   \
	REQUIRE(out, INVALID_VALUE);                                                               \
	TRY(device_get(ordinal, &device))

CUresult device_get(CUdevice ordinal, struct device **out)
{
	REQUIRE(ordinal >= 0 && ordinal < device_count, INVALID_DEVICE);
	*out = &devices[ordinal];
	return CUDA_SUCCESS;
}

static const struct profile *profile_of(const struct device *device)
{
	if (device->instance == NO_INSTANCE)
		return NULL;
	return &device->card->profiles[device->card->instances[device->instance].profile];
}

uint64_t device_capacity(const struct device *device)
{
	const struct profile *profile = profile_of(device);

	return profile ? profile->memory : device->card->total - device->card->reserved;
}

uint32_t device_sms(const struct device *device)
{
	const struct profile *profile = profile_of(device);

	if (!profile)
		return device->card->sms;
	return profile->sms * device->card->instances[device->instance].parts[device->part].slices /
	       profile->slices;
}

uint32_t device_threads_on_sm(const struct device *device)
{
	return device->card->cc_major == 7 && device->card->cc_minor == 5 ? 1024 : 2048;
}

API cuDeviceGetCount(int *count)
{
	ENTER();
	REQUIRE(count, INVALID_VALUE);
	*count = device_count;
	return CUDA_SUCCESS;
}

API cuDeviceGet(CUdevice *out, int ordinal)
{
	ENTER_DEVICE(ordinal, out);
	*out = ordinal;
	return CUDA_SUCCESS;
}

API cuDeviceGetName(char *name, int size, CUdevice ordinal)
{
	ENTER_DEVICE(ordinal, name && size > 0);

	const struct profile *profile = profile_of(device);

	(void)snprintf(name, size, "%s%s%s", device->card->name, profile ? " MIG " : "",
	               profile ? profile->name : "");
	return CUDA_SUCCESS;
}

void uuid_bytes(const char *text, unsigned char *out)
{
	text += strlen("GPU");
	for (int i = 0; i < 16; i++, text += 2) {
		text += *text == '-';
		out[i] = strtoul((char[]){text[0], text[1], 0}, NULL, 16);
	}
}

static CUresult get_uuid(unsigned char *out, CUdevice ordinal, bool of_partition)
{
	ENTER_DEVICE(ordinal, out);

	const char *text = device->card->uuid;

	if (of_partition && device->instance != NO_INSTANCE)
		text = device->card->instances[device->instance].parts[device->part].uuid;
	uuid_bytes(text, out);
	return CUDA_SUCCESS;
}

/* Only the second version tells a partition from its card. */
SAME_AS(get_uuid, cuDeviceGetUuid, (out, ordinal, false), unsigned char *out, CUdevice ordinal)
SAME_AS(get_uuid, cuDeviceGetUuid_v2, (out, ordinal, true), unsigned char *out, CUdevice ordinal)

API cuDeviceTotalMem_v2(size_t *bytes, CUdevice ordinal)
{
	ENTER_DEVICE(ordinal, bytes);
	*bytes = device_capacity(device);
	return CUDA_SUCCESS;
}

API cuDeviceTotalMem(unsigned *bytes, CUdevice ordinal)
{
	ENTER_DEVICE(ordinal, bytes);
	*bytes = device_capacity(device) > UINT32_MAX ? UINT32_MAX : device_capacity(device);
	return CUDA_SUCCESS;
}

API cuDeviceGetPCIBusId(char *id, int size, CUdevice ordinal)
{
	ENTER_DEVICE(ordinal, id && size > 0);
	(void)snprintf(id, size, "0000:%02X:00.0", device->card->bus);
	return CUDA_SUCCESS;
}

API cuDeviceGetByPCIBusId(CUdevice *out, const char *id)
{
	ENTER();
	REQUIRE(out && id && strchr(id, ':'), INVALID_VALUE);

	const char *bus = strchr(id, ':') == strrchr(id, ':') ? id : strchr(id, ':') + 1;

	for (*out = 0; *out < device_count; ++*out)
		if (devices[*out].card->bus == strtoul(bus, NULL, 16))
			return CUDA_SUCCESS;
	return CUDA_ERROR_INVALID_DEVICE;
}

API cuDeviceComputeCapability(int *major, int *minor, CUdevice ordinal)
{
	ENTER_DEVICE(ordinal, major && minor);
	*major = (int)device->card->cc_major;
	*minor = (int)device->card->cc_minor;
	return CUDA_SUCCESS;
}

API cuDeviceCanAccessPeer(int *can, CUdevice ordinal, CUdevice peer)
{
	ENTER_DEVICE(ordinal, can);
	TRY(device_get(peer, &device));
	*can = 0;
	return CUDA_SUCCESS;
}

API cuDeviceGetAttribute(int *value, int attribute, CUdevice ordinal)
{
	ENTER_DEVICE(ordinal, value && attribute > 0 && attribute <= LAST_ATTRIBUTE);

	const struct card *card = device->card;
	const uint32_t values[LAST_ATTRIBUTE + 1] = {
	    [1] = 1024, /* threads in a block, and then the sizes of blocks and grids */
	    [2] = 1024,
	    [3] = 1024,
	    [4] = 64,
	    [5] = INT32_MAX,
	    [6] = 65535,
	    [7] = 65535,
	    [8] = 49152,      /* shared memory */
	    [9] = 65536,      /* constant memory */
	    [10] = 32,        /* warp */
	    [11] = INT32_MAX, /* pitch */
	    [12] = 65536,     /* registers */
	    [13] = 1410000,   /* clock */
	    [14] = 512,       /* texture alignment */
	    [15] = 1,         /* overlaps copies */
	    [16] = device_sms(device),
	    [19] = 1, /* maps host memory */
	    [31] = 1, /* concurrent kernels */
	    [33] = card->bus,
	    [38] = 4 << 20, /* L2 cache */
	    [39] = device_threads_on_sm(device),
	    [40] = 2,  /* copy engines */
	    [41] = 1,  /* unified addressing */
	    [51] = 32, /* texture pitch alignment */
	    [75] = card->cc_major,
	    [76] = card->cc_minor,
	    [78] = 1,     /* stream priorities */
	    [81] = 65536, /* shared memory and registers of an SM */
	    [82] = 65536,
	    [83] = 1,     /* managed memory */
	    [89] = 1,     /* which the host may use at the same time */
	    [90] = 1,     /* preemption */
	    [95] = 1,     /* cooperative launches */
	    [96] = 1,     /* on several devices too */
	    [97] = 65536, /* shared memory that a block may ask for */
	    [102] = 1,    /* virtual memory */
	    [103] = 1,    /* exported as descriptors */
	    [106] = 16,   /* blocks on an SM */
	    [115] = 1,    /* pools */
	    [119] = HANDLE_POSIX_FD,
	    [121] = 1, /* arrays with deferred mapping */
	    [141] = 1, /* virtual memory and pools on the host */
	    [142] = 1,
	    [144] = 1,
	    [145] = 1,
	};

	*value = (int)values[attribute];
	return CUDA_SUCCESS;
}
