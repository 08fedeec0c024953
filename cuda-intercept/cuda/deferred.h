/* A plain buffer given to cuMemFreeAsync stays on the card until its stream gets there. */
#ifndef GPU_SHARED_DEFERRED_H
#define GPU_SHARED_DEFERRED_H

#include "cuda/holdings.h"

/* Takes over a free that holdings_take began. Returns false if it cannot watch the stream. */
bool deferred_add(CUdeviceptr address, struct holding holding, CUstream stream);

bool deferred_any(void);

/* Releases those whose streams have got there. Capture must be relaxed. */
void deferred_collect(void);

/* Releases a context's at once, before it ends and takes our events with it. */
void deferred_abandon(unsigned gpu, unsigned context);

#endif
