/* A lock for a few instructions. It costs half a mutex, and is free when zeroed. */
#ifndef GPU_SHARED_LOCK_H
#define GPU_SHARED_LOCK_H

#include "common/base.h"

struct lock {
	bool held;
};

static inline void lock(struct lock *lock)
{
	/* Sleeping, unlike yielding, lets a holder of lower priority run. */
	for (unsigned spins = 0; __atomic_exchange_n(&lock->held, true, __ATOMIC_ACQUIRE);)
		while (__atomic_load_n(&lock->held, __ATOMIC_RELAXED))
			if (++spins > 1000)
				sleep_for(20 * MICROSECOND);
}

static inline void unlock(struct lock *lock)
{
	STORE(lock->held, false);
}

#endif
