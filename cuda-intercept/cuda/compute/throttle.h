/*
 * Throttling: a launch waits for its gate and for room in its stream, and is timed.
 *
 * Lock order: a context mutex; the collector's or the table's mutex; one timer's mutex.
 */
#ifndef GPU_SHARED_THROTTLE_H
#define GPU_SHARED_THROTTLE_H

#include "cuda/driver/driver.h"

struct stream_timer;

/* Points at a word that is 0 while no launch needs throttle_enter. */
extern const uint32_t *throttle_switch;

static inline bool throttle_is_on(void)
{
	return __atomic_load_n(__atomic_load_n(&throttle_switch, __ATOMIC_RELAXED),
	                       __ATOMIC_RELAXED);
}

/*
 * These bracket a launch; throttle_leave returns `result`. The timer is NULL for a
 * launch that is not throttled, such as one that is only captured.
 */
struct stream_timer *throttle_enter(CUstream stream);
CUresult throttle_leave(struct stream_timer *timer, CUresult result);

/* The same for a launch on several streams, each of which goes through both. */
void throttle_enter_part(CUstream stream);
void throttle_leave_part(CUstream stream);

#endif
