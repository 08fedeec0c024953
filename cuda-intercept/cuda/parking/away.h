/*
 * Calls that are answered while the process is off its cards. Programs free all that they hold on
 * their way out, and waking the tenant for that would take room from others, or wait without end.
 *
 * So a free returns at once, and is carried out when the process is back. The questions that a
 * runtime asks before it frees are answered from memory. Once the process exits, whatever else
 * only lets go or waits succeeds too. Any other call, such as a copy that saves a result, wakes it.
 */
#ifndef GPU_SHARED_AWAY_H
#define GPU_SHARED_AWAY_H

#include "cuda/driver/driver.h"

/* No call that is answered here has more arguments. */
struct call {
	const char *name;
	function target;
	long a, b, c;
};

/* Must follow each call that tells or changes the thread's current context. */
void away_note_context(CUcontext current);

/* These bracket the process's absence, while its calls are held back and the driver answers ours.
 */
void away_begin(void);
void away_end(void);

/* Returns false if the call must wait until the process is back. */
bool away_answer(const struct call *call);

/* Gives a thread that is back the contexts that away_answer let it choose. */
void away_catch_up(void);

/*
 * Whether a question was answered a while ago, and no free has followed. The program may then
 * be stuck in one of the driver's private calls, and the tenant is to be woken.
 */
bool away_wants_to_wake(void);

#endif
