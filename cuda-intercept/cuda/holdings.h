/*
 * The buffers and arrays that this process holds, by address or handle.
 *
 * An entry is taken out before the driver frees its memory, since another thread
 * may be given the same address before that call returns.
 */
#ifndef GPU_SHARED_HOLDINGS_H
#define GPU_SHARED_HOLDINGS_H

#include "cuda/budget.h"

#define HOLDING_UNIT 512
#define MAX_CONTEXT_ID ((1U << 24) - 1)

/* One word, never 0. A small buffer costs nothing itself: its block is charged. */
struct holding {
	uint64_t units : 34;
	uint64_t context : 24;
	uint64_t gpu : 4;
	uint64_t managed : 1;
	uint64_t small : 1;
};

enum shelf { BUFFERS, ARRAYS };

/* Records a charge, which is a multiple of HOLDING_UNIT and not 0. */
void holdings_add(enum shelf shelf, uint64_t key, const struct charge *charge);

/* Records a small buffer. Returns whether it is the first in its block. */
bool holdings_add_small(CUdeviceptr address, const struct charge *charge);

/* Takes back the last step, for a block that did not fit. */
void holdings_undo_small(CUdeviceptr address);

/* Begins a free. If it finds the key, holdings_release or holdings_settle must follow. */
bool holdings_take(enum shelf shelf, uint64_t key, struct holding *holding);
void holdings_release(uint64_t key, struct holding holding);

/* Ends a free, by the driver's result, which it returns. */
CUresult holdings_settle(enum shelf shelf, uint64_t key, struct holding holding, CUresult result);

void holdings_release_context(unsigned gpu, unsigned context);

#endif
