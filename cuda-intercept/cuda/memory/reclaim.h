/* Memory that the program has freed and the driver gives up later, or only if asked. */
#ifndef GPU_SHARED_RECLAIM_H
#define GPU_SHARED_RECLAIM_H

#include "cuda/memory/allocations.h"

/*
 * Takes over a free that has been queued on a stream. `current` names the caller's context.
 * Returns false if it cannot watch the stream.
 */
bool reclaim_defer(const struct freeing *freeing, CUstream stream, const struct charge *current);

/* Releases a context's queued frees at once, before it ends and takes our events with it. */
void reclaim_abandon(unsigned gpu, unsigned context);

/* Takes what the driver has given up out of the account. */
void reclaim_refresh(void);

/* Has the driver give up all that it can on a GPU. */
void reclaim_idle(unsigned gpu);

/* The same, once the stream has done what is queued. */
void reclaim_after(CUstream stream, unsigned gpu);

#endif
