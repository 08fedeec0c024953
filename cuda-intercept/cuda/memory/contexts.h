/*
 * Contexts: each costs memory that no hook sees, and takes its allocations with it.
 *
 * One made by cuCtxCreate has an id of its own. Any other is taken for its
 * device's primary context, to which green contexts belong too.
 */
#ifndef GPU_SHARED_CONTEXTS_H
#define GPU_SHARED_CONTEXTS_H

#include "cuda/memory/budget.h"

#define PRIMARY 0

/* A call that may make or end a context. The GPU's context mutex is held throughout. */
struct change {
	unsigned gpu;
	unsigned context;
	uint64_t cost;
	bool begun; /* the stamp is odd */
};

/* Starts a charge for the calling thread's context. */
CUresult context_current(struct charge *charge);

/* Admits a new context. If it succeeds, context_made must follow. */
CUresult context_making(struct change *change, CUdevice device, bool primary);

/* `handle` is read only if the result is success and the context is not the primary. */
CUresult context_made(struct change *change, CUresult result, const CUcontext *handle);

/* If one of these knows the context and returns true, context_ended must follow. */
bool context_ending(struct change *change, CUcontext handle);
bool primary_ending(struct change *change, unsigned gpu);

enum fate {
	SURVIVED,
	EMPTIED, /* its allocations are gone */
	DESTROYED,
};

void context_ended(struct change *change, CUcontext handle, enum fate fate);

#endif
