/*
 * Memory that the driver keeps to serve later requests from: a pool, or what a
 * device holds for graphs. What is charged is its size, as the driver reports it.
 */
#ifndef GPU_SHARED_RESERVOIR_H
#define GPU_SHARED_RESERVOIR_H

#include "cuda/budget.h"

/* Reservoirs are reused but never freed, so their list can be walked without a lock. */
struct reservoir {
	struct reservoir *next;
	bool in_use;
	pthread_mutex_t mutex; /* guards the rest */
	CUmemoryPool pool;     /* NULL for graphs */
	unsigned gpu;
	bool managed;
	bool destroyed; /* it can no longer be asked, and goes with its last loan */
	uint64_t size;
	uint64_t loans; /* allocations from a pool that are not yet freed */
};

/* A call that may make a reservoir grow. It holds the reservoir's mutex. */
struct draw {
	struct reservoir *reservoir;
	struct charge charge;
	bool covered;    /* all the growth that can be foreseen is reserved */
	uint64_t unseen; /* as it was before the call */
};

/* Returns NULL if the host is out of memory. */
struct reservoir *reservoir_new(CUmemoryPool pool, unsigned gpu, bool managed);

/*
 * Reserves for a request of between `bytes` and `most`. If that does not fit, it goes ahead as long
 * as the reservoir may be able to serve it. On success draw_end must follow. A refusal is not
 * reported.
 */
CUresult draw_begin(struct draw *draw, struct reservoir *reservoir, uint64_t bytes, uint64_t most);

/* After the call: whether its growth fits. If not, undo it and then call draw_spill. */
bool draw_fits(struct draw *draw);
void draw_spill(struct draw *draw);
void draw_end(struct draw *draw);

/* Brings the charge up to date. */
void reservoir_look(struct reservoir *reservoir);

/* A pool goes once it is destroyed and has no loans. */
void reservoir_repay(struct reservoir *reservoir);
CUresult reservoir_destroy(struct reservoir *reservoir);

/* Whether any reservoir holds memory. */
bool reservoirs_any(void);

/* These pass over a reservoir that is being drawn on. Capture must be relaxed. */
void reservoirs_look(void);
void reservoirs_trim(unsigned gpu);

#endif
