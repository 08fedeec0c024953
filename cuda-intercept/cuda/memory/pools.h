/* The program's pools, and what it has allocated from them. What is charged is their growth. */
#ifndef GPU_SHARED_POOLS_H
#define GPU_SHARED_POOLS_H

#include "cuda/memory/pool_account.h"

/* These bracket a free. The account is NULL for an address that is from no pool. */
struct pool_account *pool_take_allocation(CUdeviceptr address);
CUresult pool_settle_allocation(struct pool_account *account, CUdeviceptr address, CUresult result);

#endif
