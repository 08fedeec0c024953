#include "common/limiter.h"

#include "common/share.h"

/* Six of the limiter's periods. */
#define PATIENCE (300 * MILLISECOND)

/* The count at which the limiter was last found standing still. */
static uint64_t stood_at[PAGE_MAX_GPUS];

bool limiter_may_be_sampling(unsigned gpu)
{
	return LOAD(share.limits->gpus[gpu].samples) != LOAD(stood_at[gpu]);
}

bool limiter_await_sample(unsigned gpu)
{
	uint64_t samples = LOAD(share.limits->gpus[gpu].samples);
	int64_t deadline = now() + PATIENCE;

	while (samples != LOAD(stood_at[gpu])) {
		nap(2 * MILLISECOND);
		if (LOAD(share.limits->gpus[gpu].samples) != samples)
			return true;
		if (now() > deadline)
			STORE(stood_at[gpu], samples);
	}
	return false;
}
