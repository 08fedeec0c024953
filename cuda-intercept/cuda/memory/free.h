#ifndef GPU_SHARED_FREE_H
#define GPU_SHARED_FREE_H

#include "cuda/driver/driver.h"

/* Whether an address is that of a live allocation. No other call may be under way. */
bool free_would_succeed(CUdeviceptr address);

#endif
