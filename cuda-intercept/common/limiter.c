#include "common/limiter.h"

#include "common/share.h"

/* Six of the limiter's periods. */
#define TIMEOUT (300 * MILLISECOND)

/* The count at which the limiter was last found standing still. */
static uint64_t stalled_at[PAGE_MAX_GPUS];

bool limiter_may_be_sampling(unsigned gpu)
{
	return LOAD(share.limits->gpus[gpu].samples) != LOAD(stalled_at[gpu]);
}

bool limiter_await_sample(unsigned gpu)
{
	uint64_t samples = LOAD(share.limits->gpus[gpu].samples);
	int64_t deadline = now() + TIMEOUT;

	while (samples != LOAD(stalled_at[gpu])) {
		sleep_for(2 * MILLISECOND);
		if (LOAD(share.limits->gpus[gpu].samples) != samples)
			return true;
		if (now() > deadline)
			STORE(stalled_at[gpu], samples);
	}
	return false;
}
