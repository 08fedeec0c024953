/* The memory that a graph's allocation nodes need when it runs. */
#ifndef GPU_SHARED_FOOTPRINT_H
#define GPU_SHARED_FOOTPRINT_H

#include "cuda/driver.h"
#include "page.h"

struct footprint {
	bool any;
	uint64_t bytes[PAGE_MAX_GPUS];
};

/* Fails for a graph that allocates on a device outside the share. */
CUresult footprint_of(CUgraph graph, struct footprint *footprint);

#endif
