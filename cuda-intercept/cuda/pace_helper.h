/*
 * The thread that looks after the tracks while the program is elsewhere. It is
 * started by the first paced launch, and sleeps while the process has no work.
 */
#ifndef GPU_SHARED_PACE_HELPER_H
#define GPU_SHARED_PACE_HELPER_H

/* Must follow whatever makes a pulse running, with no track held. */
void helper_wake(void);

#endif
