/* Drawing on what each device holds for graphs. */
#ifndef GPU_SHARED_GRAPH_MEMORY_H
#define GPU_SHARED_GRAPH_MEMORY_H

#include "cuda/footprint.h"
#include "cuda/reservoir.h"

/* One draw for each GPU that a graph allocates on. */
struct draws {
	struct draw each[PAGE_MAX_GPUS];
	unsigned count;
	bool covered;
};

/* If it succeeds, draws_end must follow. A refusal is reported. */
CUresult draws_begin(struct draws *draws, const struct footprint *need);

/* Charges what the driver took. What does not fit is given back, unless it is in use. */
CUresult draws_check(struct draws *draws, const struct footprint *need, bool may_refuse);

void draws_end(struct draws *draws);

#endif
