#include "cuda/compute/throttle.h"

#include "common/share.h"
#include "cuda/compute/batches.h"
#include "cuda/compute/collector.h"
#include "cuda/compute/gate.h"
#include "cuda/compute/progress.h"
#include "cuda/compute/streams.h"

#include <sched.h>

/*
 * Each stream has a queue of its own, so that none waits for another. This many
 * batches on one GPU slow a process that spreads its work over ever more streams.
 */
#define MAX_QUEUED 48
#define MAX_QUEUED_TIMEOUT (100 * MILLISECOND)

/* The first launch finds the real word. */
static const uint32_t unknown = 1;
const uint32_t *throttle_switch = &unknown;

static uint32_t throttled_gpus(void)
{
	if (LOAD(throttle_switch) == &unknown) {
		if (!share_open())
			return 0;
		STORE(throttle_switch, &share.limits->throttled);
	}
	return LOAD(*LOAD(throttle_switch));
}

/*
 * Queued work may itself be waiting for the program, which is waiting for room.
 * So each time that timeout runs out, twice as many launches as before get past.
 */
static bool may_pass(struct stream_timer *timer, int64_t waited)
{
	if (!timer->passes && waited > batches_timeout(timer)) {
		timer->passes = 1U << timer->escapes;
		timer->escapes += timer->escapes < 16;
	}
	if (!timer->passes)
		return false;
	timer->passes--;
	return true;
}

/* Opens a batch for the launch, if it is time to. */
static bool admit(struct stream_timer *timer, int64_t time, int64_t waited)
{
	batches_collect(timer);
	if (batches_have_room(timer, time)) {
		if (progress_queued(timer->gpu) >= MAX_QUEUED && waited < MAX_QUEUED_TIMEOUT)
			return false;
		timer->passes = timer->escapes = 0;
		batches_open(timer, time);
		return true;
	}
	if (!may_pass(timer, waited))
		return false;
	/* The first batch keeps its end, or a long kernel would never be seen to finish. */
	if (timer->count == 1)
		batches_open(timer, time);
	else
		batches_reopen(timer);
	return true;
}

struct stream_timer *throttle_enter(CUstream stream)
{
	int64_t waiting_since = 0;

	while (throttled_gpus() && stream_is_live(stream)) {
		throttle_before_launch(stream);

		struct stream_timer *timer = timer_acquire(stream);

		if (!timer)
			break;

		unsigned gpu = timer->gpu;
		int64_t time = now();

		if (!(throttled_gpus() >> gpu & 1)) {
			timer_release(timer);
			break;
		}
		if (gate_is_closed(gpu)) {
			batches_close_late(timer, time);
			timer->crowded = 0; /* if it runs dry now, that is the gate's doing */
			timer_release(timer);
			gate_wait(gpu);
			collector_wake();
			continue;
		}
		waiting_since = waiting_since ?: time;
		if (batches_join(timer, time) || admit(timer, time, time - waiting_since)) {
			gate_count_launch(gpu);
			batches_sample(timer);
			return timer;
		}

		int64_t pause = batches_crowd(timer, time);

		timer_release(timer);
		if (pause)
			sleep_for(pause);
		else
			sched_yield();
	}
	return NULL;
}

CUresult throttle_leave(struct stream_timer *timer, CUresult result)
{
	if (timer) {
		batches_count(timer);
		timer_release(timer);
		collector_wake();
	}
	return result;
}

/* No timer is held over the launch, since two threads may name them in different orders. */
void throttle_enter_part(CUstream stream)
{
	throttle_leave(throttle_enter(stream), CUDA_SUCCESS);
}

void throttle_leave_part(CUstream stream)
{
	struct stream_timer *timer = timer_find(stream);

	if (!timer)
		return;
	if (stream_is_live(stream))
		batches_cover(timer);
	timer_release(timer);
	collector_wake();
}
