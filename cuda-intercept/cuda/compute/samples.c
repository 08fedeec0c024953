#include "cuda/compute/samples.h"

/* One launch in this many is timed, on average. */
#define PERIOD 32
#define MOST_UNPAID (250 * MILLISECOND)

static bool record(struct samples *samples, unsigned n, CUstream stream)
{
	return samples->events[n] &&
	       driver.cuEventRecord(samples->events[n], stream) == CUDA_SUCCESS;
}

static int64_t between(const struct samples *samples, unsigned n)
{
	float milliseconds = 0;

	driver.cuEventElapsedTime(&milliseconds, samples->events[n], samples->events[n + 1]);
	return (int64_t)((double)milliseconds * MILLISECOND);
}

static void collect(struct samples *samples)
{
	if (samples->state != QUEUED ||
	    driver.cuEventQuery(samples->events[2]) == CUDA_ERROR_NOT_READY)
		return;

	int64_t took = between(samples, 1) - between(samples, 0);

	/*
	 * A GPU that runs out of work goes to another context, if there is one, and the sample then
	 * has that one's turn in it. A stream that has the GPU to itself runs out in every sample.
	 * A kernel too long for a light batch has been counted with a heavy one.
	 */
	if ((samples->caught_up && !samples->was_caught_up && samples->each) || took > OVERDUE)
		took = samples->each;
	took = clamp(took, MICROSECOND, OVERDUE);
	samples->each = samples->each ? (3 * samples->each + took) / 4 : took;
	samples->unpaid = clamp(samples->unpaid + took * samples->weight, 0, MOST_UNPAID);
	samples->was_caught_up = samples->caught_up;
	samples->state = NO_SAMPLE;
}

void samples_before_launch(struct samples *samples, CUstream stream)
{
	if (++samples->launches < samples->next)
		return;

	CUstreamCaptureMode mode = capture_relax();

	collect(samples);
	capture_restore(mode);
	if (samples->state == NO_SAMPLE && record(samples, 0, stream) && record(samples, 1, stream))
		samples->state = LAUNCHING;
}

void samples_after_launch(struct samples *samples, CUstream stream)
{
	if (samples->state != LAUNCHING)
		return;

	CUstreamCaptureMode mode = capture_relax();

	samples->state = record(samples, 2, stream) ? QUEUED : NO_SAMPLE;
	samples->caught_up = driver.cuEventQuery(samples->events[0]) != CUDA_ERROR_NOT_READY;
	capture_restore(mode);
	samples->weight = samples->launches;
	samples->launches = 0;
	/* The clock's low digits keep the samples from falling in step with the program. */
	samples->next =
	    1 + (unsigned)((uint64_t)now() * UINT64_C(0x9e3779b97f4a7c15) >> 32) % (2 * PERIOD);
}

int64_t samples_work_in(struct samples *samples, int64_t span)
{
	collect(samples);
	if (!samples->each)
		return span;
	span = clamp(samples->unpaid, 0, span);
	samples->unpaid -= span;
	return span;
}
