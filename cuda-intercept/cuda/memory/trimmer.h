/*
 * Giving back what the program only caches, when the limiter asks, even while the program sleeps.
 * A thread for each GPU trims the pools, asks the frameworks, and answers in the account.
 */
#ifndef GPU_SHARED_TRIMMER_H
#define GPU_SHARED_TRIMMER_H

#include "common/base.h"

/*
 * Must follow each growth of a pool, and each new context of a Python program. The thread starts
 * whatever the share's terms are, since `gpu-shared set` can make a borrower of a sleeping process.
 */
void trimmer_start(unsigned gpu);

/* A framework's frees would break a capture, so one waits for them, and they wait for it. */
void trimmer_begin_capture(void);
void trimmer_end_capture(void);
bool trimmer_sees_capture(void);

/* Keeps the threads from calling the driver. Returns false if one still may, after the timeout. */
bool trimmer_pause(int64_t timeout);
void trimmer_resume(void);

/* Whether the caller is one of the threads, inside a framework. */
bool trimmer_is_asking_here(void);

#endif
