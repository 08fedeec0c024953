#include "cuda/compute/progress.h"

#include "common/lock.h"
#include "common/share.h"
#include "cuda/memory/account.h"
#include "page.h"

/* After a rest this long, a program is taken to have waited for its work in some way of its own. */
#define REST (5 * MILLISECOND)

static struct work {
	struct lock lock;       /* the rest is written under it */
	unsigned queued, heavy; /* batches */
	int waiters;
	bool running, stuck, light;
	bool awaited;    /* written with no lock */
	int64_t counted; /* the time up to which finished batches have been paid for */
	int64_t finished;
} works[PAGE_MAX_GPUS];

ZERO_AFTER_FORK(works)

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

	STORE(progress->state,
	      (work->running ? PROGRESS_RUNNING : 0) | (work->waiters ? PROGRESS_WAITING : 0) |
	          (work->stuck ? PROGRESS_STUCK : 0) | (work->light ? PROGRESS_LIGHT : 0));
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

	if (LOAD(work->awaited) || (!work->queued && time - work->finished > REST)) {
		STORE(work->awaited, false);
		STORE(account_of(gpu)->waits, LOAD(account_of(gpu)->waits) + 1);
	}
	STORE(work->light, !work->heavy);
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

void progress_weigh(unsigned gpu)
{
	struct work *work = hold(gpu);

	work->heavy++;
	STORE(work->light, false);
	publish(gpu);
}

void progress_finish(unsigned gpu, int64_t span, bool heavy, int64_t time)
{
	struct work *work = hold(gpu);
	struct progress *progress = progress_of(gpu);

	/* Streams run side by side, so their spans can add up to more than has passed. */
	span = clamp(span, 0, time > work->counted ? time - work->counted : 0);
	work->counted += span;
	work->finished = time;
	STORE(work->queued, work->queued - 1);
	STORE(progress->busy, LOAD(progress->busy) + (uint64_t)span);
	if (work->light)
		STORE(account_of(gpu)->light_busy,
		      LOAD(account_of(gpu)->light_busy) + (uint64_t)span);
	work->heavy -= heavy;
	/* With nothing queued it stays as it was, which tells what it waits at the gate with. */
	if (work->queued)
		STORE(work->light, !work->heavy);
	publish(gpu);
}

void progress_synchronise(void)
{
	for (unsigned gpu = 0; gpu < share.gpu_count; gpu++)
		if (LOAD(works[gpu].running))
			STORE(works[gpu].awaited, true);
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

bool progress_is_light(unsigned gpu)
{
	return LOAD(works[gpu].light);
}

void progress_refresh(unsigned gpu, bool stuck, int64_t time)
{
	struct work *work = hold(gpu);

	work->stuck = stuck;
	STORE(work->running, work->queued || time - work->finished < PROGRESS_GRACE);
	publish(gpu);
}
