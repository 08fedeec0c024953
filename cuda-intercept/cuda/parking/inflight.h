/*
 * Which of the program's threads are inside a CUDA call, and holding new calls back.
 *
 * A call marks its own thread's record and then reads the barrier, with no atomic step or
 * fence. The rare side pays for the order: it raises the barrier, has the kernel fence every
 * thread, and then reads the records. So either the call backs out, or it is seen.
 */
#ifndef GPU_SHARED_INFLIGHT_H
#define GPU_SHARED_INFLIGHT_H

#include "common/base.h"

#define PER_THREAD __thread __attribute__((tls_model("initial-exec")))

/* A record's word counts the thread's calls in the high half, and those under way in the low. */
#define CALL_BEGINS ((UINT64_C(1) << 32) + 1)

/* One thread's record. It has a cache line to itself, and passes to a later thread. */
struct caller {
	uint64_t word;
	struct caller *next;
	bool taken;
} __attribute__((aligned(64)));

enum barrier { BARRIER_UP, BARRIER_DOWN, BARRIER_BROKEN };

extern PER_THREAD struct caller *inflight_self;
extern uint32_t inflight_barrier; /* a futex */

static inline void inflight_leave(struct caller *self)
{
	STORE(self->word, self->word - 1);
}

/* Returns NULL if the thread has no record yet, or the barrier is not down. */
static inline struct caller *inflight_enter(void)
{
	struct caller *self = inflight_self;

	if (__builtin_expect(!self, 0))
		return NULL;
	__atomic_store_n(&self->word, self->word + CALL_BEGINS, __ATOMIC_RELAXED);
	__atomic_signal_fence(__ATOMIC_SEQ_CST);
	if (__builtin_expect(__atomic_load_n(&inflight_barrier, __ATOMIC_ACQUIRE) == BARRIER_DOWN,
	                     1))
		return self;
	inflight_leave(self);
	return NULL;
}

/* Gives this thread a record, if it has none. Returns false with no memory for it. */
bool inflight_register(void);

/* Takes the record from this thread, which is in no call. */
void inflight_forget(void);

/* Sleeps while the barrier is up, for a second at most. */
void inflight_sleep(void);

/* Returns false if it was to go up, but calls under way might not be seen. */
bool inflight_set_barrier(enum barrier barrier);

bool inflight_any(void);

/* Reports whether any call has been under way since this was last asked, by the one thread. */
bool inflight_any_since(void);

#endif
