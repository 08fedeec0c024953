#include "cuda/memory/trimmer.h"

#include "common/say.h"
#include "common/share.h"
#include "cuda/driver/thread.h"
#include "cuda/memory/reclaim.h"

#include <linux/futex.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct {
	bool started[PAGE_MAX_GPUS];
	pthread_mutex_t mutex; /* held while a thread may call the driver */
	bool stopped, paused;  /* guarded by mutex */
} trimmer;

AFTER_FORK(forget_trimmer)
{
	memset(&trimmer, 0, sizeof(trimmer));
}

static void *run(void *started)
{
	unsigned gpu = (unsigned)((bool *)started - trimmer.started);
	const uint32_t *trims = &share.limits->gpus[gpu].loan.trims;

	prctl(PR_SET_NAME, "gpu-shared");
	for (uint32_t seen = LOAD(*trims);;) {
		syscall(SYS_futex, trims, FUTEX_WAIT, seen, NULL);
		seen = LOAD(*trims);
		pthread_mutex_lock(&trimmer.mutex);
		if (!trimmer.stopped && !trimmer.paused)
			reclaim_idle(gpu);
		pthread_mutex_unlock(&trimmer.mutex);
	}
	return NULL;
}

static void stop(void)
{
	pthread_mutex_lock(&trimmer.mutex);
	trimmer.stopped = true;
	pthread_mutex_unlock(&trimmer.mutex);
}

void trimmer_pause(bool paused)
{
	pthread_mutex_lock(&trimmer.mutex);
	trimmer.paused = paused;
	pthread_mutex_unlock(&trimmer.mutex);
}

void trimmer_start(unsigned gpu)
{
	if (share_most(gpu) == share_cap(gpu) || LOAD(trimmer.started[gpu]) ||
	    !SWAP_IF(trimmer.started[gpu], &(bool){false}, true))
		return;

	int error = thread_start(run, &trimmer.started[gpu], stop);

	if (error)
		say("cannot start a thread (%s), so this process cannot give borrowed memory back, "
		    "and may be killed for it. Raise its limit on processes.",
		    strerror(error));
}
