/* The memory that a graph's nodes need when it runs. */
#ifndef GPU_SHARED_FOOTPRINT_H
#define GPU_SHARED_FOOTPRINT_H

#include "cuda/memory/budget.h"
#include "page.h"

struct footprint {
	bool any;
	uint64_t stack;               /* for each thread, as stack_need gives it */
	uint64_t peak[PAGE_MAX_GPUS]; /* the least that it can take */
	uint64_t sum[PAGE_MAX_GPUS];  /* the most */
};

/* The same as stack_need, for a kernel node. */
uint64_t footprint_of_kernel(const CUDA_KERNEL_NODE_PARAMS *params);

/* Fails for a graph that allocates on a device outside the share. */
CUresult footprint_of(CUgraph graph, struct footprint *footprint);

#endif
