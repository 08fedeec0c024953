/* A pool's handle does not tell where it is, so we note that wherever one is handed out. */
#include "cuda/pools.h"

#include "cuda/devices.h"
#include "cuda/lock.h"
#include "cuda/table.h"

#include <stdlib.h>
#include <string.h>

struct pool {
	bool on_host;
	bool managed;
	CUdevice device;             /* negative for that of the stream of its first use */
	struct reservoir *reservoir; /* from its first use */
};

static struct {
	pthread_mutex_t mutex;
	struct table known; /* handles to pools; guarded by mutex, as they are */
	struct lock lock;
	struct table loans; /* addresses to reservoirs; guarded by lock */
} pools;

AFTER_FORK(forget_pools)
{
	memset(&pools, 0, sizeof(pools));
}

/* The caller holds the mutex. */
static struct pool *know(CUmemoryPool handle, struct pool place)
{
	struct pool *pool = table_get(&pools.known, (uintptr_t)handle).pointer;

	if (!pool && (pool = malloc(sizeof(*pool)))) {
		*pool = place;
		table_keep(&pools.known, (uintptr_t)handle, pool);
	}
	return pool;
}

static void meet(CUmemoryPool handle, CUmemLocation location, CUmemAllocationType type)
{
	bool managed = type == CU_MEM_ALLOCATION_TYPE_MANAGED;

	pthread_mutex_lock(&pools.mutex);
	know(handle, (struct pool){.on_host = location_is_host(location) && !managed,
	                           .managed = managed,
	                           .device = device_at(location)});
	pthread_mutex_unlock(&pools.mutex);
}

static CUresult start_using(struct pool *pool, CUmemoryPool handle, CUstream stream)
{
	CUdevice device = pool->device;
	CUresult result = device < 0 ? device_of_stream(stream, &device) : CUDA_SUCCESS;
	unsigned gpu;

	if (result == CUDA_SUCCESS)
		result = device_admit(device, &gpu);
	if (result != CUDA_SUCCESS)
		return result;
	pool->reservoir = reservoir_new(handle, gpu, pool->managed);
	return pool->reservoir ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult pool_find(CUmemoryPool handle, CUstream stream, struct reservoir **reservoir)
{
	CUresult result = CUDA_SUCCESS;

	pthread_mutex_lock(&pools.mutex);
	struct pool *pool = know(handle, (struct pool){.device = -1});

	if (!pool)
		result = CUDA_ERROR_OUT_OF_MEMORY;
	else if (!pool->on_host && !pool->reservoir)
		result = start_using(pool, handle, stream);
	*reservoir = pool ? pool->reservoir : NULL;
	pthread_mutex_unlock(&pools.mutex);
	return result;
}

static void put_loan(struct reservoir *reservoir, CUdeviceptr address)
{
	lock(&pools.lock);
	table_keep(&pools.loans, address, reservoir);
	unlock(&pools.lock);
}

void pool_lend(struct reservoir *reservoir, CUdeviceptr address)
{
	reservoir->loans++;
	put_loan(reservoir, address);
}

struct reservoir *pool_take_loan(CUdeviceptr address)
{
	lock(&pools.lock);
	struct reservoir *reservoir = table_take(&pools.loans, address).pointer;
	unlock(&pools.lock);

	return reservoir;
}

CUresult pool_settle_loan(struct reservoir *reservoir, CUdeviceptr address, CUresult result)
{
	if (reservoir && result == CUDA_SUCCESS)
		reservoir_repay(reservoir);
	else if (reservoir)
		put_loan(reservoir, address);
	return result;
}

CUresult cuMemPoolCreate(CUmemoryPool *out, const CUmemPoolProps *properties)
{
	CUresult result = driver.cuMemPoolCreate(out, properties);

	if (result == CUDA_SUCCESS)
		meet(*out, properties->location, properties->allocType);
	return result;
}

static CUresult of_device(CUresult result, const CUmemoryPool *out, CUdevice device)
{
	if (result == CUDA_SUCCESS)
		meet(*out, (CUmemLocation){CU_MEM_LOCATION_TYPE_DEVICE, device},
		     CU_MEM_ALLOCATION_TYPE_PINNED);
	return result;
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *out, CUdevice device)
{
	return of_device(driver.cuDeviceGetDefaultMemPool(out, device), out, device);
}

CUresult cuDeviceGetMemPool(CUmemoryPool *out, CUdevice device)
{
	return of_device(driver.cuDeviceGetMemPool(out, device), out, device);
}

CUresult cuMemGetDefaultMemPool(CUmemoryPool *out, CUmemLocation *location,
                                CUmemAllocationType type)
{
	CUresult result = driver.cuMemGetDefaultMemPool(out, location, type);

	if (result == CUDA_SUCCESS)
		meet(*out, *location, type);
	return result;
}

CUresult cuMemGetMemPool(CUmemoryPool *out, CUmemLocation *location, CUmemAllocationType type)
{
	CUresult result = driver.cuMemGetMemPool(out, location, type);

	if (result == CUDA_SUCCESS)
		meet(*out, *location, type);
	return result;
}

CUresult cuMemPoolTrimTo(CUmemoryPool handle, size_t kept)
{
	CUresult result = driver.cuMemPoolTrimTo(handle, kept);

	pthread_mutex_lock(&pools.mutex);
	struct pool *pool = table_get(&pools.known, (uintptr_t)handle).pointer;
	struct reservoir *reservoir = pool ? pool->reservoir : NULL;
	pthread_mutex_unlock(&pools.mutex);

	if (reservoir)
		reservoir_look(reservoir);
	return result;
}

/* The mutex keeps a new pool with the same handle from being met before this one is forgotten. */
CUresult cuMemPoolDestroy(CUmemoryPool handle)
{
	pthread_mutex_lock(&pools.mutex);
	struct pool *pool = table_get(&pools.known, (uintptr_t)handle).pointer;
	CUresult result = pool && pool->reservoir ? reservoir_destroy(pool->reservoir)
	                                          : driver.cuMemPoolDestroy(handle);

	if (result == CUDA_SUCCESS)
		free(table_take(&pools.known, (uintptr_t)handle).pointer);
	pthread_mutex_unlock(&pools.mutex);
	return result;
}
