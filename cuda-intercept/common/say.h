#ifndef GPU_SHARED_SAY_H
#define GPU_SHARED_SAY_H

#include "common/base.h"

/* Writes one line to standard error, in one piece. */
__attribute__((format(printf, 1, 2), cold)) void say(const char *format, ...);

/* Programs retry in loops, so each complaint is made once in a process. */
#define SAY_ONCE(...)                                                                              \
	do {                                                                                       \
		static bool said;                                                                  \
		if (!__atomic_exchange_n(&said, true, __ATOMIC_RELAXED))                           \
			say(__VA_ARGS__);                                                          \
	} while (0)

#endif
