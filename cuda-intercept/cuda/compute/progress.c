#include "cuda/compute/progress.h"

#include "common/share.h"
#include "cuda/driver/lock.h"
#include "cuda/memory/account.h"
#include "page.h"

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

static struct progress *progress_of(unsigned gpu)
{
	return &account_of(gpu)->progress;
}

static struct work *hold(unsigned gpu)
{
	lock(&works[gpu].lock);
	return &works[gpu];
}

static void publish(unsigned gpu)
{
	struct work *work = &works[gpu];
	struct progress *progress = progress_of(gpu);

	STORE(progress->state, (work->running ? PROGRESS_RUNNING : 0) |
	                           (work->waiters ? PROGRESS_WAITING : 0) |
	                           (work->stuck ? PROGRESS_STUCK : 0));
	STORE(progress->beat, LOAD(progress->beat) + 1);
	unlock(&work->lock);
}

/* Follows publish. The limiter reads the page once more after it has set the flag. */
static void notify(unsigned gpu)
{
	ADD(progress_of(gpu)->beat, 1); /* a full barrier */
	if (LOAD(share.limits->gpus[gpu].notify))
		share_notify();
}

void progress_begin(unsigned gpu, int64_t time)
{
	struct work *work = hold(gpu);
	bool was_idle = !work->running;

	if (!work->queued) {
		work->counted = time;
		STORE(progress_of(gpu)->starts, LOAD(progress_of(gpu)->starts) + 1);
	}
	STORE(work->queued, work->queued + 1);
	STORE(work->running, true);
	publish(gpu);
	if (was_idle)
		notify(gpu);
}

void progress_finish(unsigned gpu, int64_t span, int64_t time)
{
	struct work *work = hold(gpu);
	struct progress *progress = progress_of(gpu);

	/* Streams run side by side, so their spans can add up to more than has passed. */
	span = clamp(span, 0, time > work->counted ? time - work->counted : 0);
	work->counted += span;
	work->finished = time;
	STORE(work->queued, work->queued - 1);
	STORE(progress->busy, LOAD(progress->busy) + (uint64_t)span);
	publish(gpu);
}

unsigned progress_queued(unsigned gpu)
{
	return LOAD(works[gpu].queued);
}

void progress_wait(unsigned gpu, int change)
{
	struct work *work = hold(gpu);

	work->waiters += change;
	/* Between the gate and its launch, a process must not look idle. */
	if (change < 0) {
		STORE(work->running, true);
		work->finished = now();
	}
	publish(gpu);
	if (change > 0)
		notify(gpu);
}

bool progress_is_running(unsigned gpu)
{
	return LOAD(works[gpu].running);
}

void progress_refresh(unsigned gpu, bool stuck, int64_t time)
{
	struct work *work = hold(gpu);

	work->stuck = stuck;
	STORE(work->running, work->queued || time - work->finished < PROGRESS_GRACE);
	publish(gpu);
}
