/* What every file of our libraries needs. */
#ifndef GPU_SHARED_BASE_H
#define GPU_SHARED_BASE_H

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

/* Set in the builds for the loader's cache, which ask the daemon for their share: see join.h. */
#ifndef JOINS
#define JOINS 0
#endif

#define KIB (UINT64_C(1) << 10)
#define MIB (UINT64_C(1) << 20)
#define MICROSECOND INT64_C(1000)
#define MILLISECOND INT64_C(1000000)

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* For words that other threads or processes use at the same time. */
#define LOAD(word) __atomic_load_n(&(word), __ATOMIC_SEQ_CST)
#define STORE(word, value) __atomic_store_n(&(word), (value), __ATOMIC_RELEASE)
#define ADD(word, value) __atomic_fetch_add(&(word), (value), __ATOMIC_SEQ_CST)
#define SUBTRACT(word, value) __atomic_fetch_sub(&(word), (value), __ATOMIC_SEQ_CST)
#define SWAP_IF(word, expected, value)                                                             \
	__atomic_compare_exchange_n(&(word), (expected), (value), false, __ATOMIC_SEQ_CST,         \
	                            __ATOMIC_SEQ_CST)

/*
 * Heads a function body that runs in a forked child. The child owns none of its
 * parent's GPU memory, and the threads that held our locks are gone.
 */
#define AFTER_FORK(name)                                                                           \
	static void name(void);                                                                    \
	__attribute__((constructor)) static void name##_register(void)                             \
	{                                                                                          \
		pthread_atfork(NULL, NULL, name);                                                  \
	}                                                                                          \
	static void name(void)

/* For state that a child starts afresh. Zero is an unlocked mutex in glibc. */
#define ZERO_AFTER_FORK(variable)                                                                  \
	AFTER_FORK(zero_##variable)                                                                \
	{                                                                                          \
		memset(&(variable), 0, sizeof(variable));                                          \
	}

/* Sizes come from the program, so their arithmetic saturates rather than wraps. */
static inline uint64_t plus(uint64_t a, uint64_t b)
{
	return a > UINT64_MAX - b ? UINT64_MAX : a + b;
}

static inline uint64_t minus(uint64_t a, uint64_t b)
{
	return a > b ? a - b : 0;
}

static inline uint64_t times(uint64_t a, uint64_t b)
{
	uint64_t product;

	return __builtin_mul_overflow(a, b, &product) ? UINT64_MAX : product;
}

/* unit is a power of two. */
static inline uint64_t round_up(uint64_t bytes, uint64_t unit)
{
	return plus(bytes, unit - 1) & ~(unit - 1);
}

static inline uint64_t least(uint64_t a, uint64_t b)
{
	return a < b ? a : b;
}

static inline uint64_t most(uint64_t a, uint64_t b)
{
	return a > b ? a : b;
}

static inline int64_t clamp(int64_t value, int64_t low, int64_t high)
{
	if (value < low)
		return low;
	return value < high ? value : high;
}

static inline int64_t now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000 * MILLISECOND + time.tv_nsec;
}

/* Sleeps for less than a second. A signal may cut it short. */
static inline void sleep_for(int64_t nanoseconds)
{
	nanosleep(&(struct timespec){.tv_nsec = nanoseconds}, NULL);
}

#endif
