/* Either way of freeing takes memory from either way of allocating. */
#include "cuda/memory/free.h"

#include "cuda/memory/allocations.h"
#include "cuda/memory/contexts.h"
#include "cuda/memory/deferred.h"
#include "cuda/memory/pools.h"

/* It begins a free, and settles it as one that the driver has refused. */
bool free_would_succeed(CUdeviceptr address)
{
	struct allocation allocation;

	if (allocations_take(BUFFERS, address, &allocation)) {
		allocations_settle(BUFFERS, address, allocation, CUDA_ERROR_NOT_READY);
		return true;
	}

	struct pool_account *pool = pool_take_allocation(address);

	pool_settle_allocation(pool, address, CUDA_ERROR_NOT_READY);
	return pool != NULL;
}

CUresult cuMemFree_v2(CUdeviceptr address)
{
	struct allocation allocation;

	if (allocations_take(BUFFERS, address, &allocation))
		return allocations_settle(BUFFERS, address, allocation,
		                          driver.cuMemFree_v2(address));

	struct pool_account *pool = pool_take_allocation(address);
	CUresult result = pool_settle_allocation(pool, address, driver.cuMemFree_v2(address));

	if (pool)
		pool_account_refresh(pool);
	return result;
}

CUresult cuMemFree(CUdeviceptr_v1 address)
{
	struct allocation allocation;

	if (allocations_take(BUFFERS, address, &allocation))
		return allocations_settle(BUFFERS, address, allocation, driver.cuMemFree(address));
	return driver.cuMemFree(address);
}

static CUresult free_async(CUresult (*real)(CUdeviceptr, CUstream), CUdeviceptr address,
                           CUstream stream)
{
	struct allocation allocation;

	if (!allocations_take(BUFFERS, address, &allocation)) {
		struct pool_account *pool = pool_take_allocation(address);

		return pool_settle_allocation(pool, address, real(address, stream));
	}

	struct charge current;
	CUresult result = real(address, stream);

	if (result == CUDA_SUCCESS && context_current(&current) == CUDA_SUCCESS &&
	    deferred_add(address, allocation, stream, &current))
		return result;
	return allocations_settle(BUFFERS, address, allocation, result);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream)
{
	return free_async(driver.cuMemFreeAsync, address, stream);
}

CUresult cuMemFreeAsync_ptsz(CUdeviceptr address, CUstream stream)
{
	return free_async(driver.cuMemFreeAsync_ptsz, address, per_thread(stream));
}
