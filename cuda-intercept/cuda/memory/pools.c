/* A pool's handle does not tell where it is, so we note that wherever one is handed out. */
#include "cuda/memory/pools.h"

#include "common/lock.h"
#include "common/table.h"
#include "cuda/driver/devices.h"
#include "cuda/memory/growth.h"
#include "cuda/memory/reclaim.h"
#include "cuda/memory/refusal.h"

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

/* Follows a call that hands out a pool, and returns its result. */
static CUresult noted(CUresult result, const CUmemoryPool *out, const CUmemLocation *location,
                      CUmemAllocationType type)
{
	if (result != CUDA_SUCCESS)
		return result;

	bool managed = type == CU_MEM_ALLOCATION_TYPE_MANAGED;

	pthread_mutex_lock(&pools.mutex);
	find_or_add(*out, (struct pool){.on_host = location_is_host(*location) && !managed,
	                                .managed = managed,
	                                .device = device_at(*location)});
	pthread_mutex_unlock(&pools.mutex);
	return result;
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

/*
 * Finds a pool's account, which is NULL for a pool of host memory. A pool that
 * no hook has seen is taken to be on the stream's device.
 */
static CUresult pool_find(CUmemoryPool handle, CUstream stream, struct pool_account **account)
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

	if (result != CUDA_SUCCESS)
		return result;
	return noted(result, out, &properties->location, properties->allocType);
}

static CUresult of_device(CUresult result, const CUmemoryPool *out, CUdevice device)
{
	return noted(result, out, &(CUmemLocation){CU_MEM_LOCATION_TYPE_DEVICE, device},
	             CU_MEM_ALLOCATION_TYPE_PINNED);
}

HOOK(cuDeviceGetDefaultMemPool, of_device(real(out, device), out, device), CUmemoryPool *out,
     CUdevice device)
HOOK(cuDeviceGetMemPool, of_device(real(out, device), out, device), CUmemoryPool *out,
     CUdevice device)
HOOK(cuMemGetDefaultMemPool, noted(real(out, location, type), out, location, type),
     CUmemoryPool *out, CUmemLocation *location, CUmemAllocationType type)
HOOK(cuMemGetMemPool, noted(real(out, location, type), out, location, type), CUmemoryPool *out,
     CUmemLocation *location, CUmemAllocationType type)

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

/* A stream-ordered allocation. Exactly one of the two functions is set. */
struct request {
	CUresult (*from_current)(CUdeviceptr *, size_t, CUstream);
	CUresult (*from_pool)(CUdeviceptr *, size_t, CUmemoryPool, CUstream);
	CUdeviceptr *out;
	size_t bytes;
	CUmemoryPool pool;
	CUstream stream;
};

static CUresult ask_driver(const struct request *request)
{
	if (request->from_current)
		return request->from_current(request->out, request->bytes, request->stream);
	/* NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): no function of the driver is NULL. */
	return request->from_pool(request->out, request->bytes, request->pool, request->stream);
}

/* Returns false if the share has no room. Otherwise the result is the driver's. */
static bool take_from(struct pool_account *pool, const struct request *request, CUresult *result)
{
	struct growth growth;
	bool fits = true;

	if (growth_begin(&growth, pool, request->bytes, request->bytes) != CUDA_SUCCESS)
		return false;
	*result = ask_driver(request);
	if (*result == CUDA_SUCCESS && request->bytes) {
		fits = growth_fits(&growth);
		if (fits) {
			pool->allocations++;
			put_allocation(pool, *request->out);
		} else {
			/* Unlike an async free, this does not wait for the stream. */
			driver.cuMemFree_v2(*request->out);
			growth_undo(&growth);
		}
	}
	growth_end(&growth);
	return fits;
}

static CUresult find_pool(const struct request *request, struct pool_account **account)
{
	CUmemoryPool pool = request->pool;
	CUresult result = CUDA_SUCCESS;
	CUdevice device;

	if (request->from_current) {
		result = device_of_stream(request->stream, &device);
		if (result == CUDA_SUCCESS)
			result = cuDeviceGetMemPool(&pool, device);
	}
	return result == CUDA_SUCCESS ? pool_find(pool, request->stream, account) : result;
}

static CUresult allocate(const struct request *request)
{
	CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
	struct pool_account *pool = NULL;

	/* Under capture it only adds a node, and the graph is charged when it runs. */
	driver.cuStreamIsCapturing(request->stream, &capture);
	if (capture != CU_STREAM_CAPTURE_STATUS_NONE)
		return ask_driver(request);

	CUresult result = find_pool(request, &pool);

	if (result != CUDA_SUCCESS)
		return result;
	if (!pool)
		return ask_driver(request);
	if (take_from(pool, request, &result))
		return result;

	/* A pool cannot give back memory whose frees are still queued. */
	reclaim_after(request->stream, pool->gpu);
	if (take_from(pool, request, &result))
		return result;
	return refuse(pool->gpu, request->bytes, an_allocation);
}

HOOK(cuMemAllocAsync, allocate(&(struct request){real, NULL, out, bytes, NULL, stream}),
     CUdeviceptr *out, size_t bytes, CUstream stream)
HOOK(cuMemAllocAsync_ptsz,
     allocate(&(struct request){real, NULL, out, bytes, NULL, per_thread(stream)}),
     CUdeviceptr *out, size_t bytes, CUstream stream)
HOOK(cuMemAllocFromPoolAsync, allocate(&(struct request){NULL, real, out, bytes, pool, stream}),
     CUdeviceptr *out, size_t bytes, CUmemoryPool pool, CUstream stream)
HOOK(cuMemAllocFromPoolAsync_ptsz,
     allocate(&(struct request){NULL, real, out, bytes, pool, per_thread(stream)}),
     CUdeviceptr *out, size_t bytes, CUmemoryPool pool, CUstream stream)
