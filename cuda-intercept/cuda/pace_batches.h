/*
 * Timing a stream's launches in batches, by the GPU's own timestamps. An event
 * after every launch would slow short kernels, so a batch stays open until it is
 * full, or the program waits, or the helper finds it left alone.
 *
 * Every function needs the track locked.
 */
#ifndef GPU_SHARED_PACE_BATCHES_H
#define GPU_SHARED_PACE_BATCHES_H

#include "cuda/pace_tracks.h"

/* Launches that are further apart than this are not taken for one run. */
#define GAP (50 * MICROSECOND)

/* How many blocking streams the process has. The per-thread ones count as one, for good. */
extern unsigned blocking_streams;

/* Before a launch, one of these gives it a batch: the open one, a new one, or the last. */
bool batches_join(struct track *track, int64_t time);
void batches_open(struct track *track, int64_t time);
void batches_reopen(struct track *track);

/* After it, this counts it. */
void batches_count(struct track *track);

/* Stretches the last batch over a launch that has been counted before it was made. */
void batches_cover(struct track *track);

/* Ends the open batch, if there is one, from any thread. */
void batches_close_late(struct track *track, int64_t time);

/* Reports the batches that have finished. */
void batches_collect(struct track *track);

/* Reports all of them by their estimates, with no call to the driver. */
void batches_abandon(struct track *track);

bool batches_have_room(const struct track *track, int64_t time);

/* Follows each pause, and the collecting after it. */
void batches_adapt(struct track *track, int64_t time);

/* How long to leave a stream that has no room, without its running dry. */
int64_t batches_pause(const struct track *track);

/* When all that is queued should have finished. */
int64_t batches_due(const struct track *track);

/* How long a batch may take before it is suspected of waiting for the program. */
int64_t batches_patience(const struct track *track);

#endif
