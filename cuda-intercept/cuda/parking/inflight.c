#include "cuda/parking/inflight.h"

#include <limits.h>
#include <linux/futex.h>
#include <linux/membarrier.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

PER_THREAD struct caller *inflight_self;
uint32_t inflight_barrier;

static struct caller *callers; /* only ever grows at its head */
static pthread_key_t at_thread_exit;
static bool has_key;

AFTER_FORK(forget_callers)
{
	callers = inflight_self = NULL;
	inflight_barrier = BARRIER_UP;
}

/* A thread that was cancelled in a call never left it. */
static void release(void *record)
{
	struct caller *self = record;

	inflight_self = NULL;
	STORE(self->word, self->word >> 32 << 32);
	STORE(self->taken, false);
}

__attribute__((constructor)) static void make_key(void)
{
	has_key = pthread_key_create(&at_thread_exit, release) == 0;
}

bool inflight_register(void)
{
	struct caller *self = LOAD(callers);

	if (inflight_self)
		return true;
	while (self && (LOAD(self->taken) || !SWAP_IF(self->taken, &(bool){false}, true)))
		self = self->next;
	if (!self) {
		if (!(self = aligned_alloc(sizeof(*self), sizeof(*self))))
			return false;
		*self = (struct caller){.taken = true, .next = LOAD(callers)};
		while (!SWAP_IF(callers, &self->next, self))
			;
	}
	if (has_key)
		pthread_setspecific(at_thread_exit, self);
	inflight_self = self;
	return true;
}

void inflight_forget(void)
{
	if (!inflight_self)
		return;
	if (has_key)
		pthread_setspecific(at_thread_exit, NULL);
	release(inflight_self);
}

void inflight_sleep(void)
{
	syscall(SYS_futex, &inflight_barrier, FUTEX_WAIT_PRIVATE, BARRIER_UP,
	        &(struct timespec){.tv_sec = 1});
}

bool inflight_set_barrier(enum barrier barrier)
{
	if (__atomic_exchange_n(&inflight_barrier, barrier, __ATOMIC_SEQ_CST) == barrier)
		return true;
	if (barrier != BARRIER_UP) {
		syscall(SYS_futex, &inflight_barrier, FUTEX_WAKE_PRIVATE, INT_MAX);
		return true;
	}
	return syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0) == 0 &&
	       syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) == 0;
}

bool inflight_any(void)
{
	for (struct caller *each = LOAD(callers); each; each = each->next)
		if ((uint32_t)LOAD(each->word))
			return true;
	return false;
}

bool inflight_any_since(void)
{
	static uint64_t before;
	uint64_t sum = 0;

	for (struct caller *each = LOAD(callers); each; each = each->next)
		sum += LOAD(each->word);

	bool changed = sum != before;

	before = sum;
	return changed || inflight_any();
}
