/* Memory that the program has freed and the driver gives up later, or only if asked. */
#ifndef GPU_SHARED_RECLAIM_H
#define GPU_SHARED_RECLAIM_H

#include "cuda/driver/driver.h"

/* Takes what the driver has given up out of the account. */
void reclaim_refresh(void);

/* Has the driver give up all that it can on a GPU. */
void reclaim_idle(unsigned gpu);

/* The same, once the stream has done what is queued. */
void reclaim_after(CUstream stream, unsigned gpu);

#endif
