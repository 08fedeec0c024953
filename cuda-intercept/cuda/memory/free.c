/* Either way of freeing takes memory from either way of allocating. */
#include "cuda/memory/free.h"

#include "cuda/memory/allocations.h"
#include "cuda/memory/contexts.h"
#include "cuda/memory/pools.h"
#include "cuda/memory/reclaim.h"

/* It begins a free, and settles it as one that the driver has refused. */
bool free_would_succeed(CUdeviceptr address)
{
	struct freeing freeing = allocations_take(BUFFERS, address);

	if (freeing.found) {
		allocations_settle(&freeing, CUDA_ERROR_NOT_READY);
		return true;
	}

	struct pool_account *pool = pool_take_allocation(address);

	pool_settle_allocation(pool, address, CUDA_ERROR_NOT_READY);
	return pool != NULL;
}

CUresult cuMemFree_v2(CUdeviceptr address)
{
	struct freeing freeing = allocations_take(BUFFERS, address);

	if (freeing.found)
		return allocations_settle(&freeing, driver.cuMemFree_v2(address));

	struct pool_account *pool = pool_take_allocation(address);
	CUresult result = pool_settle_allocation(pool, address, driver.cuMemFree_v2(address));

	if (pool)
		pool_account_refresh(pool);
	return result;
}

CUresult cuMemFree(CUdeviceptr_v1 address)
{
	struct freeing freeing = allocations_take(BUFFERS, address);

	return allocations_settle(&freeing, driver.cuMemFree(address));
}

static CUresult free_async(CUresult (*real)(CUdeviceptr, CUstream), CUdeviceptr address,
                           CUstream stream)
{
	struct freeing freeing = allocations_take(BUFFERS, address);

	if (!freeing.found) {
		struct pool_account *pool = pool_take_allocation(address);

		return pool_settle_allocation(pool, address, real(address, stream));
	}

	struct charge current;
	CUresult result = real(address, stream);

	if (result == CUDA_SUCCESS && context_current(&current) == CUDA_SUCCESS &&
	    reclaim_defer(&freeing, stream, &current))
		return result;
	return allocations_settle(&freeing, result);
}

HOOK(cuMemFreeAsync, free_async(real, address, stream), CUdeviceptr address, CUstream stream)
HOOK(cuMemFreeAsync_ptsz, free_async(real, address, per_thread(stream)), CUdeviceptr address,
     CUstream stream)
