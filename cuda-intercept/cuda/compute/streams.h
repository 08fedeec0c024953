/* The moments at which throttling must let go of the program's streams and contexts. */
#ifndef GPU_SHARED_STREAMS_H
#define GPU_SHARED_STREAMS_H

#include "cuda/driver/driver.h"

/* Ends the batches that could not be ended after a launch on this stream without adding order. */
void throttle_before_launch(CUstream stream);

/* The program is about to wait, so no launch will join the open batches. */
void throttle_before_wait(void);

/* An event that the collector recorded during a capture would be lost, or would break it. */
void throttle_before_capture(void);

/* These bracket a call that may end a context, and its events and streams with it. */
void throttle_context_ending(unsigned gpu, unsigned context);
void throttle_context_ended(unsigned gpu, unsigned context, bool gone);

/* A context is about to end that we cannot tell from the primary one. */
void throttle_forget_streams(void);

#endif
