/*
 * Pacing: a launch waits for its gate and for room in its stream, and is timed.
 *
 * Lock order: a context mutex; the helper's or the table's mutex; one track's mutex.
 */
#ifndef GPU_SHARED_PACE_H
#define GPU_SHARED_PACE_H

#include "cuda/driver.h"

struct track;

/* Points at a word that is 0 while no launch needs pace_enter. */
extern const uint32_t *pace_switch;

static inline bool pace_is_on(void)
{
	return __atomic_load_n(__atomic_load_n(&pace_switch, __ATOMIC_RELAXED), __ATOMIC_RELAXED);
}

/*
 * These bracket a launch; pace_leave returns `result`. The track is NULL for a
 * launch that is not paced, such as one that is only captured.
 */
struct track *pace_enter(CUstream stream);
CUresult pace_leave(struct track *track, CUresult result);

/* The same for a launch on several streams, each of which goes through both. */
void pace_enter_part(CUstream stream);
void pace_leave_part(CUstream stream);

#endif
