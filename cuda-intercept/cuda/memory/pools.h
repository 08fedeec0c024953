/* The pools that the program has been handed, and what it has allocated from them. */
#ifndef GPU_SHARED_POOLS_H
#define GPU_SHARED_POOLS_H

#include "cuda/memory/pool_account.h"

/*
 * Finds a pool's account, which is NULL for a pool of host memory. A pool that
 * no hook has seen is taken to be on the stream's device.
 */
CUresult pool_find(CUmemoryPool handle, CUstream stream, struct pool_account **account);

/* The caller holds the account's mutex. */
void pool_add_allocation(struct pool_account *account, CUdeviceptr address);

/* These bracket a free. The account is NULL for an address that is from no pool. */
struct pool_account *pool_take_allocation(CUdeviceptr address);
CUresult pool_settle_allocation(struct pool_account *account, CUdeviceptr address, CUresult result);

#endif
