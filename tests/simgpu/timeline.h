/*
 * GPU time. Nothing runs or sleeps for a kernel: what a card has done is a function of the queued
 * ops' timestamps, which whoever needs it works out in a private draft and publishes with one
 * compare-and-swap. The server and libcuda both compile this.
 */
#ifndef SIMGPU_TIMELINE_H
#define SIMGPU_TIMELINE_H

#include "state.h"

uint64_t timeline_now(void);

/*
 * Brings an engine up to now, drafting in the given pair of snapshots, which must be the caller's
 * alone. Returns the snapshot that it published.
 */
const struct snapshot *timeline_advance(struct state *state, uint32_t engine, uint32_t pair);

/*
 * When the lane will have finished every op before `mark` if nothing more is queued, or `horizon`
 * if that is sooner. `from` is what the caller's last timeline_advance returned.
 */
uint64_t timeline_predict(struct state *state, const struct snapshot *from, uint32_t lane,
                          uint64_t mark, uint64_t horizon);

const struct member *timeline_member(const struct snapshot *snapshot, uint32_t lane);

/* For the server only. Leaving drops the lane's unfinished work and returns its record. */
void timeline_start(struct state *state);
bool timeline_join(struct state *state, uint32_t engine, uint32_t lane);
struct member timeline_leave(struct state *state, uint32_t engine, uint32_t lane);

#endif
