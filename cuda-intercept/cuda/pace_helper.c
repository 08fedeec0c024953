#include "cuda/pace_helper.h"

#include "common/say.h"
#include "common/share.h"
#include "cuda/pace_batches.h"
#include "cuda/pace_pulse.h"

#include <errno.h>
#include <linux/futex.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LONGEST_NAP (2 * MILLISECOND)

enum { UNBORN, ASLEEP, AWAKE };

static struct {
	uint32_t state;        /* a futex */
	pthread_mutex_t mutex; /* held while the helper may call the driver */
	bool dismissed;        /* guarded by mutex */
} helper;

AFTER_FORK(forget_helper)
{
	memset(&helper, 0, sizeof(helper));
}

/* Returns how long the track can be left alone. */
static int64_t tend_track(struct track *track, uint32_t *stuck)
{
	CUcontext context = track->context;
	int64_t time = now();

	if (!track->count || track->frozen || driver.cuCtxPushCurrent_v2(context) != CUDA_SUCCESS)
		return LONGEST_NAP;
	/* A program that is still launching fills its batch by itself. */
	if (time - track->launched > GAP && batches_due(track) - time < 2 * PULSE_GRACE)
		batches_close_late(track, time);
	batches_collect(track);
	driver.cuCtxPopCurrent_v2(&context);
	if (!track->count)
		return LONGEST_NAP;
	if (time - track->started > batches_patience(track))
		*stuck |= 1U << track->gpu;

	int64_t left = batches_due(track) - time;

	return left > 0 ? left - (track->open ? PULSE_GRACE : 0) : -left / 8;
}

static int64_t tend(void)
{
	int64_t pause = LONGEST_NAP;
	uint32_t stuck = 0;

	for (struct track *track = tracks_begin(); track < tracks_end(); track++) {
		int64_t wanted = 2 * PULSE_GRACE;

		if (!LOAD(track->count))
			continue;
		if (pthread_mutex_trylock(&track->mutex) == 0) {
			wanted = tend_track(track, &stuck);
			track_release(track);
		}
		pause = wanted < pause ? wanted : pause;
	}
	for (unsigned gpu = 0; gpu < share.gpu_count; gpu++) {
		if (!pulse_is_running(gpu))
			continue;
		pulse_tend(gpu, stuck >> gpu & 1, now());
		if (!pulse_queued(gpu))
			pause = 0;
	}
	return clamp(pause, PULSE_GRACE, LONGEST_NAP);
}

static bool any_running(void)
{
	for (unsigned gpu = 0; gpu < share.gpu_count; gpu++)
		if (pulse_is_running(gpu))
			return true;
	return false;
}

static void *run(void *unused)
{
	prctl(PR_SET_NAME, "gpu-shared");
	capture_relax();
	for (;;) {
		pthread_mutex_lock(&helper.mutex);
		int64_t pause = helper.dismissed ? 0 : tend();
		pthread_mutex_unlock(&helper.mutex);

		if (!pause)
			return unused;
		if (any_running()) {
			nap(pause);
			continue;
		}
		__atomic_store_n(&helper.state, ASLEEP, __ATOMIC_SEQ_CST);
		if (!any_running())
			syscall(SYS_futex, &helper.state, FUTEX_WAIT_PRIVATE, ASLEEP, NULL);
		STORE(helper.state, AWAKE);
	}
}

/* The driver takes itself apart at exit, after this, since it was loaded before. */
static void dismiss(void)
{
	pthread_mutex_lock(&helper.mutex);
	helper.dismissed = true;
	pthread_mutex_unlock(&helper.mutex);
}

__attribute__((cold)) static void start(void)
{
	pthread_attr_t attributes;
	pthread_t thread;
	sigset_t all;
	sigset_t old;

	pthread_attr_init(&attributes);
	pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
	/* The thread inherits the mask, and so takes none of the program's signals. */
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &old);

	int error = atexit(dismiss) ? ENOMEM : pthread_create(&thread, &attributes, run, NULL);

	pthread_sigmask(SIG_SETMASK, &old, NULL);
	pthread_attr_destroy(&attributes);
	if (error)
		say("cannot start a thread (%s), so this process's GPU time is counted late. "
		    "Raise its limit on processes.",
		    strerror(error));
}

void helper_wake(void)
{
	uint32_t state = LOAD(helper.state);

	if (state == AWAKE || !SWAP_IF(helper.state, &state, AWAKE))
		return;
	if (state == UNBORN)
		start();
	else
		syscall(SYS_futex, &helper.state, FUTEX_WAKE_PRIVATE, 1);
}
