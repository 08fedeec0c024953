/* Charging the memory that each device keeps for graphs. */
#ifndef GPU_SHARED_GRAPH_MEMORY_H
#define GPU_SHARED_GRAPH_MEMORY_H

#include "cuda/memory/footprint.h"
#include "cuda/memory/growth.h"

/* One growth for each GPU that a graph allocates on. */
struct graph_growth {
	struct growth each[PAGE_MAX_GPUS];
	unsigned count;
	bool covered;
};

/* If it succeeds, graph_growth_end must follow. A refusal is reported. */
CUresult graph_growth_begin(struct graph_growth *memory, const struct footprint *need);

/* Charges what the driver took. What does not fit is given back, unless it is in use. */
CUresult graph_growth_check(struct graph_growth *memory, const struct footprint *need,
                            bool may_refuse);

void graph_growth_end(struct graph_growth *memory);

#endif
