/*
 * The thread that reports finished batches while the program is elsewhere. It is
 * started by the first throttled launch, and sleeps while the process has no work.
 */
#ifndef GPU_SHARED_COLLECTOR_H
#define GPU_SHARED_COLLECTOR_H

#include <pthread.h>
#include <stdbool.h>

/* Once true, the thread calls the driver no more until the next launch. */
bool collector_is_idle(void);

/* Must follow whatever marks the process as running, with no timer held. */
void collector_wake(void);

/* Is pthread_mutex_trylock for a timer, but fails only if one of the program's threads has it. */
int collector_outwait(pthread_mutex_t *timer_mutex);

#endif
