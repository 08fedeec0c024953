/*
 * A parked process on its way out. Frameworks and the runtime free all that they hold before they
 * end. Waking the tenant for that would take room from others, or wait for it without end, so such
 * calls are answered here. Any other call, such as a copy that saves a result, wakes it as usual.
 */
#ifndef GPU_SHARED_EXIT_H
#define GPU_SHARED_EXIT_H

#include "cuda/driver/driver.h"

/* Must follow each call that tells or changes the thread's current context. */
void exit_note_context(void);

/* Must come before each lock of the process, while the program's calls are held back. */
void exit_prepare(void);

/* Returns true if the process is exiting and this call, with these first arguments, is answered. */
bool exit_answer(const char *name, long a, long b, long c);

/* Once the process runs again, gives the thread the contexts that exit_answer let it choose. */
void exit_catch_up(void);

#endif
