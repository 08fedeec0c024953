/* The pools that the program has been handed, and what it has allocated from them. */
#ifndef GPU_SHARED_POOLS_H
#define GPU_SHARED_POOLS_H

#include "cuda/reservoir.h"

/*
 * Finds a pool's reservoir, which is NULL for a pool of host memory. A pool that
 * no hook has seen is taken to be on the stream's device.
 */
CUresult pool_find(CUmemoryPool handle, CUstream stream, struct reservoir **reservoir);

/* The caller is drawing on the reservoir. */
void pool_lend(struct reservoir *reservoir, CUdeviceptr address);

/* These bracket a free. The reservoir is NULL for an address that is from no pool. */
struct reservoir *pool_take_loan(CUdeviceptr address);
CUresult pool_settle_loan(struct reservoir *reservoir, CUdeviceptr address, CUresult result);

#endif
