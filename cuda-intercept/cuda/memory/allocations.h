/*
 * The buffers and arrays that this process holds, by address or handle.
 *
 * An entry is taken out before the driver frees its memory, since another thread
 * may be given the same address before that call returns.
 */
#ifndef GPU_SHARED_ALLOCATIONS_H
#define GPU_SHARED_ALLOCATIONS_H

#include "cuda/memory/account.h"

#define ALLOCATION_UNIT 512
#define MAX_CONTEXT_ID ((1U << 24) - 1)

/* One word, never 0. A small buffer costs nothing itself: its block is charged. */
struct allocation {
	uint64_t units : 34;
	uint64_t context : 24;
	uint64_t gpu : 4;
	uint64_t managed : 1;
	uint64_t small : 1;
};

enum allocation_kind { BUFFERS, ARRAYS };

/* Records a charge, which is a multiple of ALLOCATION_UNIT and not 0. */
void allocations_add(enum allocation_kind kind, uint64_t key, const struct charge *charge);

/* Records a small buffer. Returns whether it is the first in its block. */
bool allocations_add_small(CUdeviceptr address, const struct charge *charge);

/* Takes back the last step, for a block that did not fit. */
void allocations_undo_small(CUdeviceptr address);

/* A free that is under way. */
struct freeing {
	enum allocation_kind kind;
	uint64_t key;
	struct allocation allocation;
	bool found;
};

/* Begins a free. If it finds the key, allocations_settle must follow. */
struct freeing allocations_take(enum allocation_kind kind, uint64_t key);

/* Ends a free, by the driver's result, which it returns. */
CUresult allocations_settle(const struct freeing *freeing, CUresult result);

void allocations_release_context(unsigned gpu, unsigned context);

#endif
