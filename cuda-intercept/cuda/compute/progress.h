/*
 * What this process tells the limiter of its work on each GPU: see struct progress.
 * Each call that changes it also changes its beat. All need the account open.
 */
#ifndef GPU_SHARED_PROGRESS_H
#define GPU_SHARED_PROGRESS_H

#include "common/base.h"

/* How long a process counts as running after its work, to cover the gap to its next launch. */
#define PROGRESS_GRACE (150 * MICROSECOND)

/* A batch has been opened at that time, or has finished after `span`. */
void progress_begin(unsigned gpu, int64_t time);
void progress_finish(unsigned gpu, int64_t span, int64_t time);

/* How many batches have been opened and have not finished. */
unsigned progress_queued(unsigned gpu);

/* Changes the number of launches that wait at the gate. */
void progress_wait(unsigned gpu, int change);

bool progress_is_running(unsigned gpu);

/* Must be called every few milliseconds while the process is running. */
void progress_refresh(unsigned gpu, bool stuck, int64_t time);

#endif
