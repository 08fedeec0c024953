/*
 * What this process tells the limiter of its work on each GPU: see struct pulse.
 * Each call that changes it is a sign of life too. All need the account open.
 */
#ifndef GPU_SHARED_PACE_PULSE_H
#define GPU_SHARED_PACE_PULSE_H

#include "common/base.h"

/* How long a process counts as running after its work, to cover the gap to its next launch. */
#define PULSE_GRACE (150 * MICROSECOND)

/* A batch has been opened at that time, or has finished after `span`. */
void pulse_begin(unsigned gpu, int64_t time);
void pulse_finish(unsigned gpu, int64_t span, int64_t time);

/* How many batches have been opened and have not finished. */
unsigned pulse_queued(unsigned gpu);

/* Changes the number of launches that wait at the gate. */
void pulse_wait(unsigned gpu, int change);

bool pulse_is_running(unsigned gpu);

/* Must be called every few milliseconds while the process is running. */
void pulse_tend(unsigned gpu, bool stuck, int64_t time);

#endif
