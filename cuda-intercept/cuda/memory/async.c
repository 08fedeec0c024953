/* Stream-ordered allocation. What is charged is the growth of the pool. */
#include "cuda/driver/devices.h"
#include "cuda/memory/growth.h"
#include "cuda/memory/pools.h"
#include "cuda/memory/reclaim.h"
#include "cuda/memory/refusal.h"

/* Exactly one of the two functions is set. */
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
			pool_add_allocation(pool, *request->out);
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

CUresult cuMemAllocAsync(CUdeviceptr *out, size_t bytes, CUstream stream)
{
	return allocate(&(struct request){driver.cuMemAllocAsync, NULL, out, bytes, NULL, stream});
}

CUresult cuMemAllocAsync_ptsz(CUdeviceptr *out, size_t bytes, CUstream stream)
{
	return allocate(&(struct request){driver.cuMemAllocAsync_ptsz, NULL, out, bytes, NULL,
	                                  per_thread(stream)});
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *out, size_t bytes, CUmemoryPool pool, CUstream stream)
{
	return allocate(
	    &(struct request){NULL, driver.cuMemAllocFromPoolAsync, out, bytes, pool, stream});
}

CUresult cuMemAllocFromPoolAsync_ptsz(CUdeviceptr *out, size_t bytes, CUmemoryPool pool,
                                      CUstream stream)
{
	return allocate(&(struct request){NULL, driver.cuMemAllocFromPoolAsync_ptsz, out, bytes,
	                                  pool, per_thread(stream)});
}
