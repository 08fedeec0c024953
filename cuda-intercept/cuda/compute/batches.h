/*
 * Timing a stream's launches in batches, by the GPU's own timestamps. An event
 * after every launch would slow short kernels, so a batch stays open until it is
 * full, or the program waits, or the collector finds it left alone.
 *
 * Every function needs the timer locked.
 */
#ifndef GPU_SHARED_BATCHES_H
#define GPU_SHARED_BATCHES_H

#include "cuda/compute/timers.h"

/* Launches that are further apart than this are not taken for one run. */
#define GAP (150 * MICROSECOND)

/* How many blocking streams the process has. The per-thread ones count as one, for good. */
extern unsigned blocking_streams;

/* Before a launch, one of these gives it a batch: the open one, a new one, or the last. */
bool batches_join(struct stream_timer *timer, int64_t time);
void batches_open(struct stream_timer *timer, int64_t time);
void batches_reopen(struct stream_timer *timer);

/* Then these bracket the launch. */
void batches_sample(struct stream_timer *timer);
void batches_count(struct stream_timer *timer);

/* Stretches the last batch over a launch that has been counted before it was made. */
void batches_cover(struct stream_timer *timer);

/* Ends the open batch, if there is one, from any thread. */
void batches_close_late(struct stream_timer *timer, int64_t time);

/* Reports the batches that have finished. */
void batches_collect(struct stream_timer *timer);

/* Reports all of them by their estimates, with no call to the driver. */
void batches_abandon(struct stream_timer *timer);

bool batches_have_room(const struct stream_timer *timer, int64_t time);

/* Notes that a launch has found no room. Returns how long it can sleep without the stream's running
 * dry, which may be 0. */
int64_t batches_crowd(struct stream_timer *timer, int64_t time);

/* When all that is queued should have finished. */
int64_t batches_due(const struct stream_timer *timer);

/* How long a batch may take before it is suspected of waiting for the program. */
int64_t batches_timeout(const struct stream_timer *timer);

#endif
