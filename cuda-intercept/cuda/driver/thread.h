/* The library's own threads, which take none of the program's signals. */
#ifndef GPU_SHARED_THREAD_H
#define GPU_SHARED_THREAD_H

#include "common/base.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>

/*
 * The driver takes itself apart at exit, after `stop` has run, since it was loaded before. So
 * `stop` must keep the thread from calling the driver again. Returns 0 or an errno.
 */
static inline int thread_start(void *(*run)(void *), void *argument, void (*stop)(void))
{
	pthread_attr_t attributes;
	pthread_t thread;
	sigset_t all;
	sigset_t old;

	pthread_attr_init(&attributes);
	pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &old);

	int error = atexit(stop) ? ENOMEM : pthread_create(&thread, &attributes, run, argument);

	pthread_sigmask(SIG_SETMASK, &old, NULL);
	pthread_attr_destroy(&attributes);
	return error;
}

#endif
