/* A plain buffer given to cuMemFreeAsync stays on the card until its stream gets there. */
#ifndef GPU_SHARED_DEFERRED_H
#define GPU_SHARED_DEFERRED_H

#include "cuda/memory/allocations.h"

/*
 * Takes over a free that allocations_take began. `current` names the caller's context.
 * Returns false if it cannot watch the stream.
 */
bool deferred_add(CUdeviceptr address, struct allocation allocation, CUstream stream,
                  const struct charge *current);

bool deferred_any(void);

/* Releases those whose streams have got there. Capture must be relaxed. */
void deferred_collect(void);

/* Releases a context's at once, before it ends and takes our events with it. */
void deferred_abandon(unsigned gpu, unsigned context);

#endif
