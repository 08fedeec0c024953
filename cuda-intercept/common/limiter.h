/* Waiting for the limiter, which may be gone. Only its count of samples tells. */
#ifndef GPU_SHARED_LIMITER_H
#define GPU_SHARED_LIMITER_H

#include "common/base.h"

/* False before the first sample, and from a wait in vain until the next sample. */
bool limiter_may_be_sampling(unsigned gpu);

/* Waits for the next sample. Returns false, soon or at once, if none comes. */
bool limiter_await_sample(unsigned gpu);

#endif
