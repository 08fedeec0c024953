/* A pool's handle does not tell where it is, so we note that wherever one is handed out. */
#include "cuda/memory/pools.h"

#include "cuda/driver/devices.h"
#include "cuda/driver/lock.h"
#include "cuda/driver/table.h"

#include <stdlib.h>

struct pool {
	bool on_host;
	bool managed;
	CUdevice device;              /* negative for that of the stream of its first use */
	struct pool_account *account; /* from its first use */
};

static struct {
	pthread_mutex_t mutex;
	struct table known; /* handles to pools; guarded by mutex, as they are */
	struct lock lock;
	struct table allocations; /* addresses to accounts; guarded by lock */
} pools;

ZERO_AFTER_FORK(pools)

/* The caller holds the mutex. */
static struct pool *find_or_add(CUmemoryPool handle, struct pool place)
{
	struct pool *pool = table_get(&pools.known, (uintptr_t)handle).pointer;

	if (!pool && (pool = malloc(sizeof(*pool)))) {
		*pool = place;
		table_keep(&pools.known, (uintptr_t)handle, pool);
	}
	return pool;
}

static void note_location(CUmemoryPool handle, CUmemLocation location, CUmemAllocationType type)
{
	bool managed = type == CU_MEM_ALLOCATION_TYPE_MANAGED;

	pthread_mutex_lock(&pools.mutex);
	find_or_add(handle, (struct pool){.on_host = location_is_host(location) && !managed,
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
	pool->account = pool_account_new(handle, gpu, pool->managed);
	return pool->account ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult pool_find(CUmemoryPool handle, CUstream stream, struct pool_account **account)
{
	CUresult result = CUDA_SUCCESS;

	pthread_mutex_lock(&pools.mutex);
	struct pool *pool = find_or_add(handle, (struct pool){.device = -1});

	if (!pool)
		result = CUDA_ERROR_OUT_OF_MEMORY;
	else if (!pool->on_host && !pool->account)
		result = start_using(pool, handle, stream);
	*account = pool ? pool->account : NULL;
	pthread_mutex_unlock(&pools.mutex);
	return result;
}

static void put_allocation(struct pool_account *account, CUdeviceptr address)
{
	lock(&pools.lock);
	table_keep(&pools.allocations, address, account);
	unlock(&pools.lock);
}

void pool_add_allocation(struct pool_account *account, CUdeviceptr address)
{
	account->allocations++;
	put_allocation(account, address);
}

struct pool_account *pool_take_allocation(CUdeviceptr address)
{
	lock(&pools.lock);
	struct pool_account *account = table_take(&pools.allocations, address).pointer;
	unlock(&pools.lock);

	return account;
}

CUresult pool_settle_allocation(struct pool_account *account, CUdeviceptr address, CUresult result)
{
	if (account && result == CUDA_SUCCESS)
		pool_account_freed(account);
	else if (account)
		put_allocation(account, address);
	return result;
}

CUresult cuMemPoolCreate(CUmemoryPool *out, const CUmemPoolProps *properties)
{
	CUresult result = driver.cuMemPoolCreate(out, properties);

	if (result == CUDA_SUCCESS)
		note_location(*out, properties->location, properties->allocType);
	return result;
}

static CUresult of_device(CUresult result, const CUmemoryPool *out, CUdevice device)
{
	if (result == CUDA_SUCCESS)
		note_location(*out, (CUmemLocation){CU_MEM_LOCATION_TYPE_DEVICE, device},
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
		note_location(*out, *location, type);
	return result;
}

CUresult cuMemGetMemPool(CUmemoryPool *out, CUmemLocation *location, CUmemAllocationType type)
{
	CUresult result = driver.cuMemGetMemPool(out, location, type);

	if (result == CUDA_SUCCESS)
		note_location(*out, *location, type);
	return result;
}

CUresult cuMemPoolTrimTo(CUmemoryPool handle, size_t kept)
{
	CUresult result = driver.cuMemPoolTrimTo(handle, kept);

	pthread_mutex_lock(&pools.mutex);
	struct pool *pool = table_get(&pools.known, (uintptr_t)handle).pointer;
	struct pool_account *account = pool ? pool->account : NULL;
	pthread_mutex_unlock(&pools.mutex);

	if (account)
		pool_account_refresh(account);
	return result;
}

/* The mutex keeps a new pool with the same handle from being noted before this one is forgotten. */
CUresult cuMemPoolDestroy(CUmemoryPool handle)
{
	pthread_mutex_lock(&pools.mutex);
	struct pool *pool = table_get(&pools.known, (uintptr_t)handle).pointer;
	CUresult result = pool && pool->account ? pool_account_destroy(pool->account)
	                                        : driver.cuMemPoolDestroy(handle);

	if (result == CUDA_SUCCESS)
		free(table_take(&pools.known, (uintptr_t)handle).pointer);
	pthread_mutex_unlock(&pools.mutex);
	return result;
}
