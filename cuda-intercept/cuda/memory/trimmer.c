#include "cuda/memory/trimmer.h"

#include "common/say.h"
#include "common/share.h"
#include "cuda/driver/devices.h"
#include "cuda/driver/thread.h"
#include "cuda/memory/account.h"
#include "cuda/memory/python.h"
#include "cuda/memory/reclaim.h"

#include <linux/futex.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A framework's frees wait for the work that is queued. The program never waits longer for them. */
#define FRAMEWORK_TIMEOUT (10000 * MILLISECOND)

/* A thread raises `asking` and then reads the three below it. Whoever sets those does the reverse.
 */
static struct {
	bool started[PAGE_MAX_GPUS];
	pthread_mutex_t mutex; /* held while a thread trims pools */
	unsigned asking;
	int captures;
	bool stopped, paused; /* set under mutex */
} trimmer;

static __thread bool asking_here;

ZERO_AFTER_FORK(trimmer)

static void leave_framework(void)
{
	asking_here = false;
	SUBTRACT(trimmer.asking, 1);
}

static bool enter_framework(void)
{
	ADD(trimmer.asking, 1);
	asking_here = !LOAD(trimmer.captures) && !LOAD(trimmer.paused) && !LOAD(trimmer.stopped);
	if (!asking_here)
		leave_framework();
	return asking_here;
}

bool trimmer_is_asking_here(void)
{
	return asking_here;
}

static bool await_frameworks(int64_t timeout)
{
	if (!LOAD(trimmer.asking))
		return true;

	int64_t deadline = now() + timeout;
	void *state = python_unlock();

	while (LOAD(trimmer.asking) && now() < deadline)
		sleep_for(100 * MICROSECOND);

	bool left = !LOAD(trimmer.asking);

	python_relock(state);
	return left;
}

/* Returns false if there may be more to give back at another moment. */
static bool trim(unsigned gpu)
{
	pthread_mutex_lock(&trimmer.mutex);
	bool may_call = !trimmer.stopped && !trimmer.paused;
	bool has_primary = may_call && primary_is_active(gpu);

	if (may_call)
		reclaim_idle(gpu);
	pthread_mutex_unlock(&trimmer.mutex);

	/* Frameworks use the primary context, and must not be the cause of a new one. */
	if (!has_primary)
		return may_call;
	return python_empty_caches(device_of(gpu), enter_framework, leave_framework);
}

static void *run(void *started)
{
	unsigned gpu = (unsigned)((bool *)started - trimmer.started);
	const uint32_t *trims = &share.limits->gpus[gpu].loan.trims;
	uint32_t seen = (uint32_t)LOAD(account_of(gpu)->trimmed);

	prctl(PR_SET_NAME, "gpu-shared");
	for (;;) {
		while (LOAD(*trims) == seen)
			syscall(SYS_futex, trims, FUTEX_WAIT, seen, NULL);
		seen = LOAD(*trims);
		if (trim(gpu))
			STORE(account_of(gpu)->trimmed, TRIMMED | seen);
	}
	return NULL;
}

static void set_under_mutex(bool *flag, bool value)
{
	pthread_mutex_lock(&trimmer.mutex);
	__atomic_store_n(flag, value, __ATOMIC_SEQ_CST);
	pthread_mutex_unlock(&trimmer.mutex);
}

static void stop(void)
{
	set_under_mutex(&trimmer.stopped, true);
	/* An interpreter that ends waits by itself, and may have ended a thread that is counted. */
	if (!python_is_ending())
		await_frameworks(FRAMEWORK_TIMEOUT);
}

bool trimmer_pause(int64_t timeout)
{
	set_under_mutex(&trimmer.paused, true);
	return await_frameworks(timeout);
}

void trimmer_resume(void)
{
	set_under_mutex(&trimmer.paused, false);
}

void trimmer_begin_capture(void)
{
	ADD(trimmer.captures, 1);
	await_frameworks(FRAMEWORK_TIMEOUT);
}

void trimmer_end_capture(void)
{
	SUBTRACT(trimmer.captures, 1);
}

bool trimmer_sees_capture(void)
{
	return LOAD(trimmer.captures) != 0;
}

void trimmer_start(unsigned gpu)
{
	if (LOAD(trimmer.started[gpu]) || !SWAP_IF(trimmer.started[gpu], &(bool){false}, true))
		return;
	STORE(account_of(gpu)->trimmed, TRIMMED | LOAD(share.limits->gpus[gpu].loan.trims));

	int error = thread_start(run, &trimmer.started[gpu], stop);

	if (!error)
		return;
	STORE(account_of(gpu)->trimmed, 0);
	if (share_most(gpu) > share_cap(gpu))
		say("cannot start a thread (%s), so this process cannot give borrowed memory back, "
		    "and may be killed for it. Raise its limit on processes.",
		    strerror(error));
}
