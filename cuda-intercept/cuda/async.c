/* Stream-ordered allocation. What is charged is the growth of the pool. */
#include "cuda/devices.h"
#include "cuda/pools.h"
#include "cuda/reclaim.h"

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
static bool draw_from(struct reservoir *pool, const struct request *request, CUresult *result)
{
	struct draw draw;
	bool fits = true;

	if (draw_begin(&draw, pool, request->bytes, request->bytes) != CUDA_SUCCESS)
		return false;
	*result = ask_driver(request);
	if (*result == CUDA_SUCCESS && request->bytes) {
		fits = draw_fits(&draw);
		if (fits) {
			pool_lend(pool, *request->out);
		} else {
			/* Unlike an async free, this does not wait for the stream. */
			driver.cuMemFree_v2(*request->out);
			draw_spill(&draw);
		}
	}
	draw_end(&draw);
	return fits;
}

static CUresult find_pool(const struct request *request, struct reservoir **reservoir)
{
	CUmemoryPool pool = request->pool;
	CUresult result = CUDA_SUCCESS;
	CUdevice device;

	if (request->from_current) {
		result = device_of_stream(request->stream, &device);
		if (result == CUDA_SUCCESS)
			result = cuDeviceGetMemPool(&pool, device);
	}
	return result == CUDA_SUCCESS ? pool_find(pool, request->stream, reservoir) : result;
}

static CUresult allocate(const struct request *request)
{
	CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
	struct reservoir *pool = NULL;

	/* Under capture it only adds a node, and the graph is charged when it runs. */
	driver.cuStreamIsCapturing(request->stream, &capture);
	if (capture != CU_STREAM_CAPTURE_STATUS_NONE)
		return ask_driver(request);

	CUresult result = find_pool(request, &pool);

	if (result != CUDA_SUCCESS)
		return result;
	if (!pool)
		return ask_driver(request);
	if (draw_from(pool, request, &result))
		return result;

	/* A pool cannot give back memory whose frees are still queued. */
	reclaim_after(request->stream, pool->gpu);
	if (draw_from(pool, request, &result))
		return result;
	return budget_refuse(pool->gpu, request->bytes, "an allocation");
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
