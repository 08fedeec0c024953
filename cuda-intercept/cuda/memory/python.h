/*
 * The program's Python interpreter, if it has one. A framework's allocator frees its cache only
 * when it is refused, which a borrower is not, so caches.py asks it by its public function.
 */
#ifndef GPU_SHARED_PYTHON_H
#define GPU_SHARED_PYTHON_H

#include "cuda/driver/driver.h"

/* Whether the process has had a running interpreter of version 3.8 or later at any call of this. */
bool python_find(void);

/* Whether that interpreter has begun to exit. */
bool python_is_ending(void);

/*
 * Has the frameworks empty their caches, from a thread of our own. It waits for the interpreter's
 * lock, for ever if the program keeps that, and Python may end the thread meanwhile. With the lock
 * it calls `enter`, and if that agrees, asks and calls `leave`. Returns false if it is to be tried
 * again later.
 */
bool python_empty_caches(CUdevice device, bool (*enter)(void), void (*leave)(void));

/* Between these two, a thread of the program's that holds the interpreter's lock lets go of it. */
void *python_unlock(void);
void python_relock(void *state);

#endif
