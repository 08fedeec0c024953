#include "cuda/parking/checkpoint.h"

#include "common/say.h"
#include "common/share.h"
#include "cuda/compute/collector.h"
#include "cuda/driver/thread.h"
#include "cuda/memory/account.h"
#include "cuda/memory/trimmer.h"
#include "cuda/parking/away.h"
#include "cuda/parking/inflight.h"

#include <linux/futex.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define TICK (250 * MILLISECOND)
/* How long calls under way have to return, and then queued work to finish. */
#define LOCK_TIMEOUT (2000 * MILLISECOND)
/* A limiter that takes no sample for this long has gone. */
#define LIMITER_TIMEOUT (2000 * MILLISECOND)
#define LONG_WAIT (10000 * MILLISECOND)

static struct {
	pthread_mutex_t mutex;         /* held while the thread starts, or may call the driver */
	struct parking_report *report; /* set once, under mutex */
	bool exiting;                  /* guarded by mutex */
	uint32_t ruled_out;

	/* The rest is the thread's own. */
	bool in_driver; /* false if the process had nothing on a card when it was locked */
	bool wishes_to_wake;
	uint64_t samples;
	int64_t heard;
} self;

ZERO_AFTER_FORK(self)

void checkpoint_rule_out(uint32_t obstacle)
{
	STORE(self.ruled_out, obstacle);
}

static void set_state(uint32_t state)
{
	__atomic_store_n(&self.report->state, state, __ATOMIC_SEQ_CST);
}

static void report_use(void)
{
	uint32_t obstacle = LOAD(self.ruled_out);

	for (unsigned gpu = 0; gpu < share.gpu_count && !obstacle; gpu++)
		obstacle = LOAD(account_of(gpu)->managed) ? OBSTACLE_MANAGED : 0;
	STORE(self.report->obstacle, obstacle);
	if (inflight_any_since() || !collector_is_idle())
		ADD(self.report->activity, 1);
}

static bool holds_memory(void)
{
	for (unsigned gpu = 0; gpu < share.gpu_count; gpu++)
		if (account_unseen(gpu) ||
		    LOAD(account_of(gpu)->reserved) != LOAD(account_of(gpu)->released))
			return true;
	return false;
}

static void refuse(uint32_t order, CUresult error)
{
	STORE(self.report->error, error);
	STORE(self.report->refused, order);
}

static void break_down(const char *step, CUresult error)
{
	say("the driver could not %s this process (CUDA error %d), so what it had on the GPU is "
	    "lost and its CUDA calls fail. Start it again without park-after, and see `dmesg`.",
	    step, error);
	STORE(self.report->error, error);
	set_state(PROCESS_BROKEN);
	inflight_set_barrier(BARRIER_BROKEN);
}

/* The wish counts as one more call that waits. */
static void follow_wish_to_wake(void)
{
	bool wishes = away_wants_to_wake();

	if (wishes == self.wishes_to_wake)
		return;
	self.wishes_to_wake = wishes;
	ADD(self.report->waiting, wishes ? 1 : -1);
	share_notify();
}

static void let_run(void)
{
	away_end();
	follow_wish_to_wake();
	trimmer_resume();
	set_state(PROCESS_RUNNING);
	inflight_set_barrier(BARRIER_DOWN);
}

static CUresult lock_process(void)
{
	int64_t deadline = now() + LOCK_TIMEOUT;

	/* First, as a framework that is emptying its cache may need a lock that a held call has. */
	if (!trimmer_pause(LOCK_TIMEOUT))
		return CUDA_ERROR_NOT_READY;
	if (!inflight_set_barrier(BARRIER_UP))
		return CUDA_ERROR_NOT_PERMITTED;
	while (inflight_any() || !collector_is_idle()) {
		if (now() > deadline)
			return CUDA_ERROR_NOT_READY;
		sleep_for(MILLISECOND);
	}
	report_use();
	if (LOAD(self.report->obstacle))
		return CUDA_ERROR_NOT_SUPPORTED;
	away_begin();
	if (!(self.in_driver = holds_memory()))
		return CUDA_SUCCESS;
	return driver.cuCheckpointProcessLock(
	    getpid(), &(CUcheckpointLockArgs){.timeoutMs = LOCK_TIMEOUT / MILLISECOND});
}

/* The arguments of the other three calls are 64 bytes each, and zero means the default. */
#define STEP(call) (self.in_driver ? driver.call(getpid(), (void *)(uint64_t[8]){0}) : CUDA_SUCCESS)

static void unlock_process(void)
{
	CUresult result = STEP(cuCheckpointProcessUnlock);

	if (result == CUDA_SUCCESS)
		let_run();
	else
		break_down("unlock", result);
}

static void leave(uint32_t order)
{
	CUresult result = STEP(cuCheckpointProcessCheckpoint);

	if (result == CUDA_SUCCESS) {
		set_state(PROCESS_PARKED);
		return;
	}
	checkpoint_rule_out(OBSTACLE_REFUSED);
	refuse(order, result);
	unlock_process();
}

/* The limiter orders ORDER_STAY and then reads the state, so one of us sees the other. */
static void restore(uint32_t order)
{
	set_state(PROCESS_RESTORING);
	if (LOAD(share.limits->order) != order) {
		set_state(PROCESS_PARKED);
		return;
	}

	CUresult result = STEP(cuCheckpointProcessRestore);

	if (result == CUDA_SUCCESS)
		unlock_process();
	else
		break_down("restore", result);
}

/* While the room is still the tenant's, a call does not wait for a limiter that has gone. */
static bool is_abandoned(uint32_t order)
{
	uint64_t samples = LOAD(share.limits->gpus[0].samples);

	if (samples != self.samples) {
		self.samples = samples;
		self.heard = now();
	}
	return (order & ORDER_MASK) != ORDER_STAY && LOAD(self.report->waiting) &&
	       now() - self.heard > LIMITER_TIMEOUT;
}

/* Takes one step towards the order. Returns false if there is none to take. */
static bool advance(uint32_t order)
{
	uint32_t state = LOAD(self.report->state);

	if (is_abandoned(order) && (order & ORDER_MASK) != ORDER_RUN)
		refuse(order, CUDA_ERROR_NOT_READY);

	bool run = (order & ORDER_MASK) == ORDER_RUN || LOAD(self.report->refused) == order;

	if (state == PROCESS_RUNNING && run) {
		let_run();
		return false;
	}
	if (state == PROCESS_RUNNING) {
		CUresult result = self.exiting ? CUDA_ERROR_NOT_READY : lock_process();

		if (result == CUDA_SUCCESS)
			set_state(PROCESS_LOCKED);
		else
			refuse(order, result);
		return true;
	}
	/* The driver may be taking itself apart. */
	if (self.exiting && !LOAD(self.report->waiting))
		return false;
	if (state == PROCESS_LOCKED && run)
		unlock_process();
	else if (state == PROCESS_LOCKED && (order & ORDER_MASK) != ORDER_LOCK)
		leave(order);
	else if (state == PROCESS_PARKED && run)
		restore(order);
	else
		return false;
	return true;
}

static void *run(void *unused)
{
	prctl(PR_SET_NAME, "gpu-shared");
	for (;;) {
		/* The limiter orders and then reads the slots. We took ours, and now read the
		 * order. */
		ADD(self.report->activity, 0);

		uint32_t order = LOAD(share.limits->order);

		report_use();
		follow_wish_to_wake();
		pthread_mutex_lock(&self.mutex);

		bool moved = advance(order);

		pthread_mutex_unlock(&self.mutex);
		if (!moved)
			syscall(SYS_futex, &share.limits->order, FUTEX_WAIT, order,
			        &(struct timespec){.tv_nsec = TICK});
	}
	return unused;
}

static void stop(void)
{
	pthread_mutex_lock(&self.mutex);
	self.exiting = true;
	pthread_mutex_unlock(&self.mutex);
}

/* With no pages or no slot the process gets no GPU memory, and the hooks say why. */
static void start(void)
{
	if (!share_open() || !account_open()) {
		inflight_set_barrier(BARRIER_DOWN);
		return;
	}
	STORE(self.report, account_parking());

	int error = thread_start(run, NULL, stop);

	if (error) {
		say("cannot start a thread (%s), which park-after needs, so CUDA calls fail. "
		    "Raise this process's limit on processes.",
		    strerror(error));
		inflight_set_barrier(BARRIER_BROKEN);
	}
}

CUresult checkpoint_await(void)
{
	if (!inflight_register())
		return CUDA_ERROR_OUT_OF_MEMORY;
	if (!LOAD(self.report)) {
		pthread_mutex_lock(&self.mutex);
		if (!self.report && LOAD(inflight_barrier) == BARRIER_UP)
			start();
		pthread_mutex_unlock(&self.mutex);
	}
	if (LOAD(inflight_barrier) == BARRIER_UP) {
		int64_t since = now();

		ADD(self.report->waiting, 1);
		share_notify();
		while (LOAD(inflight_barrier) == BARRIER_UP) {
			inflight_sleep();
			if (now() - since > LONG_WAIT)
				SAY_ONCE("share %.15s is parked, and this process waits to be back "
				         "on its "
				         "GPU. `gpu-shared status` shows who holds the room.",
				         share.limits->share_id);
		}
		SUBTRACT(self.report->waiting, 1);
	}
	return LOAD(inflight_barrier) == BARRIER_BROKEN ? CUDA_ERROR_ILLEGAL_STATE : CUDA_SUCCESS;
}
