#include "cuda/pace_pulse.h"

#include "cuda/account.h"
#include "cuda/lock.h"
#include "pace_page.h"

#include <string.h>

static struct work {
	struct lock lock; /* the rest is written under it */
	unsigned queued;
	int waiters;
	bool running, stuck;
	int64_t counted; /* the time up to which finished batches have been paid for */
	int64_t finished;
} works[PAGE_MAX_GPUS];

AFTER_FORK(forget_work)
{
	memset(works, 0, sizeof(works));
}

static struct pulse *pulse_of(unsigned gpu)
{
	return (struct pulse *)((char *)account_of(gpu) + PAGE_PULSE_AT);
}

static struct work *hold(unsigned gpu)
{
	lock(&works[gpu].lock);
	return &works[gpu];
}

static void publish(unsigned gpu)
{
	struct work *work = &works[gpu];
	struct pulse *pulse = pulse_of(gpu);

	STORE(pulse->state, (work->running ? PULSE_RUNNING : 0) |
	                        (work->waiters ? PULSE_WAITING : 0) |
	                        (work->stuck ? PULSE_STUCK : 0));
	STORE(pulse->beat, LOAD(pulse->beat) + 1);
	unlock(&work->lock);
}

void pulse_begin(unsigned gpu, int64_t time)
{
	struct work *work = hold(gpu);

	if (!work->queued) {
		work->counted = time;
		STORE(pulse_of(gpu)->starts, LOAD(pulse_of(gpu)->starts) + 1);
	}
	STORE(work->queued, work->queued + 1);
	STORE(work->running, true);
	publish(gpu);
}

void pulse_finish(unsigned gpu, int64_t span, int64_t time)
{
	struct work *work = hold(gpu);
	struct pulse *pulse = pulse_of(gpu);

	/* Streams run side by side, so their spans can add up to more than has passed. */
	span = clamp(span, 0, time > work->counted ? time - work->counted : 0);
	work->counted += span;
	work->finished = time;
	STORE(work->queued, work->queued - 1);
	STORE(pulse->busy, LOAD(pulse->busy) + (uint64_t)span);
	publish(gpu);
}

unsigned pulse_queued(unsigned gpu)
{
	return LOAD(works[gpu].queued);
}

void pulse_wait(unsigned gpu, int change)
{
	struct work *work = hold(gpu);

	work->waiters += change;
	/* Between the gate and its launch, a process must not look idle. */
	if (change < 0) {
		STORE(work->running, true);
		work->finished = now();
	}
	publish(gpu);
}

bool pulse_is_running(unsigned gpu)
{
	return LOAD(works[gpu].running);
}

void pulse_tend(unsigned gpu, bool stuck, int64_t time)
{
	struct work *work = hold(gpu);

	work->stuck = stuck;
	STORE(work->running, work->queued || time - work->finished < PULSE_GRACE);
	publish(gpu);
}
