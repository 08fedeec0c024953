/*
 * What this process tells the limiter of its work on each GPU: see struct progress.
 * Each call that changes it also changes its beat. All need the account open.
 */
#ifndef GPU_SHARED_PROGRESS_H
#define GPU_SHARED_PROGRESS_H

#include "common/base.h"

/* How long a process counts as running after its work, to cover the gap to its next launch. */
#define PROGRESS_GRACE (150 * MICROSECOND)

/* A batch has been opened at that time. */
void progress_begin(unsigned gpu, int64_t time);

/* One of those has turned out to be heavy: see struct batch. The process is light while it has
 * none. */
void progress_weigh(unsigned gpu);

/* One has finished after `span`. */
void progress_finish(unsigned gpu, int64_t span, bool heavy, int64_t time);

/* The program is about to wait for its work, on any GPU. */
void progress_synchronise(void);

/* How many batches have been opened and have not finished. */
unsigned progress_queued(unsigned gpu);

/* Changes the number of launches that wait at the gate. */
void progress_wait(unsigned gpu, int change);

bool progress_is_running(unsigned gpu);
bool progress_is_light(unsigned gpu);

/* Must be called every few milliseconds while the process is running. */
void progress_refresh(unsigned gpu, bool stuck, int64_t time);

#endif
