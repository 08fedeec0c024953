#include "cuda/compute/collector.h"

#include "common/say.h"
#include "common/share.h"
#include "cuda/compute/batches.h"
#include "cuda/compute/progress.h"
#include "cuda/driver/thread.h"

#include <linux/futex.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LONGEST_SLEEP (2 * MILLISECOND)

enum { NOT_STARTED, ASLEEP, AWAKE };

static struct {
	uint32_t state;        /* a futex */
	pthread_mutex_t mutex; /* held while the collector may call the driver */
	bool stopped;          /* guarded by mutex */
} collector;

AFTER_FORK(forget_collector)
{
	memset(&collector, 0, sizeof(collector));
}

/* Returns how long the timer can be left alone. */
static int64_t collect_timer(struct stream_timer *timer, uint32_t *stuck)
{
	CUcontext context = timer->context;
	int64_t time = now();

	if (!timer->count || timer->frozen || driver.cuCtxPushCurrent_v2(context) != CUDA_SUCCESS)
		return LONGEST_SLEEP;
	/* A program that is still launching fills its batch by itself. */
	if (time - timer->launched > GAP && batches_due(timer) - time < 2 * PROGRESS_GRACE)
		batches_close_late(timer, time);
	batches_collect(timer);
	driver.cuCtxPopCurrent_v2(&context);
	if (!timer->count)
		return LONGEST_SLEEP;
	if (time - timer->started > batches_timeout(timer))
		*stuck |= 1U << timer->gpu;

	int64_t left = batches_due(timer) - time;

	return left > 0 ? left - (timer->open ? PROGRESS_GRACE : 0) : -left / 8;
}

static int64_t collect(void)
{
	int64_t pause = LONGEST_SLEEP;
	uint32_t stuck = 0;

	for (struct stream_timer *timer = timers_begin(); timer < timers_end(); timer++) {
		int64_t wanted = 2 * PROGRESS_GRACE;

		if (!LOAD(timer->count))
			continue;
		if (pthread_mutex_trylock(&timer->mutex) == 0) {
			wanted = collect_timer(timer, &stuck);
			timer_release(timer);
		}
		pause = wanted < pause ? wanted : pause;
	}
	for (unsigned gpu = 0; gpu < share.gpu_count; gpu++) {
		if (!progress_is_running(gpu))
			continue;
		progress_refresh(gpu, stuck >> gpu & 1, now());
		if (!progress_queued(gpu))
			pause = 0;
	}
	return clamp(pause, PROGRESS_GRACE, LONGEST_SLEEP);
}

static bool any_running(void)
{
	for (unsigned gpu = 0; gpu < share.gpu_count; gpu++)
		if (progress_is_running(gpu))
			return true;
	return false;
}

static void *run(void *unused)
{
	prctl(PR_SET_NAME, "gpu-shared");
	capture_relax();
	for (;;) {
		pthread_mutex_lock(&collector.mutex);
		int64_t pause = collector.stopped ? 0 : collect();
		pthread_mutex_unlock(&collector.mutex);

		if (!pause)
			return unused;
		if (any_running()) {
			sleep_for(pause);
			continue;
		}
		__atomic_store_n(&collector.state, ASLEEP, __ATOMIC_SEQ_CST);
		if (!any_running())
			syscall(SYS_futex, &collector.state, FUTEX_WAIT_PRIVATE, ASLEEP, NULL);
		STORE(collector.state, AWAKE);
	}
}

static void stop(void)
{
	pthread_mutex_lock(&collector.mutex);
	collector.stopped = true;
	pthread_mutex_unlock(&collector.mutex);
}

__attribute__((cold)) static void start(void)
{
	int error = thread_start(run, NULL, stop);

	if (error)
		say("cannot start a thread (%s), so this process's GPU time is counted late. "
		    "Raise its limit on processes.",
		    strerror(error));
}

int collector_outwait(pthread_mutex_t *timer_mutex)
{
	if (pthread_mutex_trylock(timer_mutex) == 0)
		return 0;
	pthread_mutex_lock(&collector.mutex);

	int error = pthread_mutex_trylock(timer_mutex);

	pthread_mutex_unlock(&collector.mutex);
	return error;
}

bool collector_is_idle(void)
{
	return LOAD(collector.state) != AWAKE && !any_running();
}

void collector_wake(void)
{
	uint32_t state = LOAD(collector.state);

	if (state == AWAKE || !SWAP_IF(collector.state, &state, AWAKE))
		return;
	if (state == NOT_STARTED)
		start();
	else
		syscall(SYS_futex, &collector.state, FUTEX_WAKE_PRIVATE, 1);
}
