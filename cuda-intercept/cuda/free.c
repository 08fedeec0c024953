/* Either way of freeing takes memory from either way of allocating. */
#include "cuda/deferred.h"
#include "cuda/holdings.h"
#include "cuda/pools.h"

CUresult cuMemFree_v2(CUdeviceptr address)
{
	struct holding holding;

	if (holdings_take(BUFFERS, address, &holding))
		return holdings_settle(BUFFERS, address, holding, driver.cuMemFree_v2(address));

	struct reservoir *pool = pool_take_loan(address);
	CUresult result = pool_settle_loan(pool, address, driver.cuMemFree_v2(address));

	if (pool)
		reservoir_look(pool);
	return result;
}

CUresult cuMemFree(CUdeviceptr_v1 address)
{
	struct holding holding;

	if (holdings_take(BUFFERS, address, &holding))
		return holdings_settle(BUFFERS, address, holding, driver.cuMemFree(address));
	return driver.cuMemFree(address);
}

static CUresult free_async(CUresult (*real)(CUdeviceptr, CUstream), CUdeviceptr address,
                           CUstream stream)
{
	struct holding holding;

	if (!holdings_take(BUFFERS, address, &holding)) {
		struct reservoir *pool = pool_take_loan(address);

		return pool_settle_loan(pool, address, real(address, stream));
	}

	CUresult result = real(address, stream);

	if (result == CUDA_SUCCESS && deferred_add(address, holding, stream))
		return result;
	return holdings_settle(BUFFERS, address, holding, result);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream)
{
	return free_async(driver.cuMemFreeAsync, address, stream);
}

CUresult cuMemFreeAsync_ptsz(CUdeviceptr address, CUstream stream)
{
	return free_async(driver.cuMemFreeAsync_ptsz, address, per_thread(stream));
}
