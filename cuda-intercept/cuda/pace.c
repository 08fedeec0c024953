#include "cuda/pace.h"

#include "common/share.h"
#include "cuda/pace_batches.h"
#include "cuda/pace_gate.h"
#include "cuda/pace_helper.h"
#include "cuda/pace_pulse.h"
#include "cuda/pace_streams.h"
#include "pace_page.h"

/*
 * Each stream has a queue of its own, so that none waits for another. This many
 * batches on one GPU slow a process that spreads its work over ever more streams.
 */
#define CROWD 32
#define CROWD_PATIENCE (100 * MILLISECOND)

/* The first launch finds the real word. */
static const uint32_t unknown = 1;
const uint32_t *pace_switch = &unknown;

static uint32_t paced_gpus(void)
{
	if (LOAD(pace_switch) == &unknown) {
		if (!share_open())
			return 0;
		STORE(pace_switch, (const uint32_t *)((const char *)share.limits + PAGE_PACED_AT));
	}
	return LOAD(*LOAD(pace_switch));
}

/*
 * Queued work may itself be waiting for the program, which is waiting for room.
 * So each time that patience runs out, twice as many launches as before get past.
 */
static bool may_pass(struct track *track, int64_t waited)
{
	if (!track->passes && waited > batches_patience(track)) {
		track->passes = 1U << track->escapes;
		track->escapes += track->escapes < 16;
	}
	if (!track->passes)
		return false;
	track->passes--;
	return true;
}

/* Opens a batch for the launch, if it is time to. */
static bool admit(struct track *track, int64_t time, int64_t waited)
{
	if (batches_have_room(track, time)) {
		if (pulse_queued(track->gpu) >= CROWD && waited < CROWD_PATIENCE)
			return false;
		track->passes = track->escapes = 0;
		batches_open(track, time);
		return true;
	}
	if (!may_pass(track, waited))
		return false;
	batches_reopen(track);
	return true;
}

struct track *pace_enter(CUstream stream)
{
	int64_t waiting_since = 0;
	int64_t pause = 0;

	while (paced_gpus() && stream_is_live(stream)) {
		pace_before_launch(stream);

		struct track *track = track_acquire(stream);

		if (!track)
			break;

		unsigned gpu = track->gpu;
		int64_t time = now();

		if (!(paced_gpus() >> gpu & 1)) {
			track_release(track);
			break;
		}
		if (gate_is_closed(gpu)) {
			batches_close_late(track, time);
			track_release(track);
			gate_wait(gpu);
			helper_wake();
			pause = 0;
			continue;
		}
		if (batches_join(track, time))
			return track;
		batches_collect(track);
		if (pause)
			batches_adapt(track, time);
		if (!waiting_since)
			waiting_since = time;
		if (admit(track, time, time - waiting_since))
			return track;
		pause = batches_pause(track);
		track_release(track);
		nap(pause);
	}
	return NULL;
}

CUresult pace_leave(struct track *track, CUresult result)
{
	if (track) {
		batches_count(track);
		track_release(track);
		helper_wake();
	}
	return result;
}

/* No track is held over the launch, since two threads may name them in different orders. */
void pace_enter_part(CUstream stream)
{
	pace_leave(pace_enter(stream), CUDA_SUCCESS);
}

void pace_leave_part(CUstream stream)
{
	struct track *track = track_find(stream);

	if (!track)
		return;
	if (stream_is_live(stream))
		batches_cover(track);
	track_release(track);
	helper_wake();
}
