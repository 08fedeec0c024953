/* The moments at which pacing must let go of the program's streams and contexts. */
#ifndef GPU_SHARED_PACE_STREAMS_H
#define GPU_SHARED_PACE_STREAMS_H

#include "cuda/driver.h"

/* Ends the batches that could not be ended after a launch on this stream without adding order. */
void pace_before_launch(CUstream stream);

/* The program is about to wait, so no launch will join the open batches. */
void pace_before_wait(void);

/* These bracket a call that may end a context, and its events and streams with it. */
void pace_context_ending(unsigned gpu, unsigned context);
void pace_context_ended(unsigned gpu, unsigned context, bool gone);

/* A context is about to end that we cannot tell from the primary one. */
void pace_forget_streams(void);

#endif
