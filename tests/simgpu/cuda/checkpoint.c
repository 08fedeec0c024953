/*
 * A process checkpoints itself. Device memory is host memory here already, so no byte moves:
 * the card gets its memory back, and the calls take the time that copying would.
 */
#include <unistd.h>

#include "work.h"

enum { RUNNING, LOCKED, CHECKPOINTED, FAILED };

struct lock_arguments {
	unsigned timeout_ms;
};

bool calls_locked, memory_is_shared;
struct contexts active_contexts;

static pthread_cond_t unlocked = PTHREAD_COND_INITIALIZER;
static int state;
static bool restore_failed;
static struct {
	uint64_t bytes;
	uint32_t contexts;
} images[MAX_CARDS];

void checkpoint_await_unlock(void)
{
	while (calls_locked)
		pthread_cond_wait(&unlocked, &driver_lock);
}

#define ENTER_IN(pid, wanted)                                                                      \
	ENTER_EVEN_IF_LOCKED();                                                                    \
	REQUIRE((pid) == getpid(), NOT_SUPPORTED);                                                 \
	REQUIRE(wanted, ILLEGAL_STATE)

static void set_locked(bool locked)
{
	calls_locked = locked;
	pthread_cond_broadcast(&unlocked);
}

static bool work_is_done(void)
{
	for (struct context *each = LIST_FIRST(&active_contexts); each;
	     each = LIST_NEXT(each, active))
		if (!queue_passed(mark_of(each, each->queue.tail)))
			return false;
	return true;
}

API cuCheckpointProcessGetState(int pid, int *out)
{
	ENTER_IN(pid, true);
	REQUIRE(out, INVALID_VALUE);
	*out = state;
	return CUDA_SUCCESS;
}

API cuCheckpointProcessLock(int pid, const struct lock_arguments *arguments)
{
	ENTER_IN(pid, !calls_locked);

	uint64_t timeout = arguments ? arguments->timeout_ms * (uint64_t)1000000 : 0;

	set_locked(true);
	for (uint64_t start = link_now(); !work_is_done();) {
		if (timeout && link_now() - start > timeout) {
			set_locked(false);
			return CUDA_ERROR_NOT_READY;
		}
		pthread_mutex_unlock(&driver_lock);
		link_sleep(1000000);
		pthread_mutex_lock(&driver_lock);
	}
	state = LOCKED;
	return CUDA_SUCCESS;
}

static bool is_movable(const struct device *device)
{
	const struct account *account = device->account;

	return !account || (!account->managed && account->lists == LIST_COMPUTE &&
	                    device->instance == NO_INSTANCE);
}

static void copy(uint64_t bytes, uint64_t ns_per_gib)
{
	link_sleep(bytes / MIB * ns_per_gib / 1024);
}

/* A real attempt on what the driver cannot move may leave the process broken. Here it does. */
API cuCheckpointProcessCheckpoint(int pid, const void *arguments UNUSED)
{
	ENTER_IN(pid, state == LOCKED);
	REQUIRE(!LOAD(node->knobs.checkpoints_fail), OPERATING_SYSTEM);
	state = FAILED;
	REQUIRE(!memory_is_shared, NOT_SUPPORTED);
	for (int i = 0; i < device_count; i++)
		REQUIRE(is_movable(&devices[i]), NOT_SUPPORTED);
	link_sleep(LOAD(node->knobs.checkpoint_ns));
	for (int i = 0; i < device_count; i++) {
		struct account *account = devices[i].account;

		if (!account)
			continue;
		images[i].bytes = account_held(account);
		images[i].contexts = account->contexts;
		copy(images[i].bytes, LOAD(node->knobs.checkpoint_gib_ns));
		account_give(&devices[i], images[i].bytes);
		STORE(account->contexts, 0);
	}
	state = CHECKPOINTED;
	return CUDA_SUCCESS;
}

/* As on driver 580, a restore that has run out of memory can never be tried again. */
API cuCheckpointProcessRestore(int pid, const void *arguments UNUSED)
{
	ENTER_IN(pid, state == CHECKPOINTED);
	REQUIRE(!restore_failed, OPERATING_SYSTEM);
	restore_failed = true;
	for (int i = 0; i < device_count; i++) {
		if (!images[i].bytes)
			continue;

		/* Half way, so that there is time to lose the room. */
		copy(images[i].bytes / 2, LOAD(node->knobs.restore_gib_ns));
		TRY(account_take(&devices[i], images[i].bytes));
		STORE(devices[i].account->contexts, images[i].contexts);
		copy(images[i].bytes / 2, LOAD(node->knobs.restore_gib_ns));
	}
	restore_failed = false;
	state = LOCKED;
	return CUDA_SUCCESS;
}

API cuCheckpointProcessUnlock(int pid, const void *arguments UNUSED)
{
	ENTER_IN(pid, state == LOCKED);
	state = RUNNING;
	set_locked(false);
	return CUDA_SUCCESS;
}
