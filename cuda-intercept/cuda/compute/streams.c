#include "cuda/compute/streams.h"

#include "cuda/compute/batches.h"
#include "cuda/compute/collector.h"
#include "cuda/compute/progress.h"

enum which { UNLESS_BUSY, ALL, BLOCKING };

/* A batch that stayed open past a launch on the legacy stream could hang the program. */
static int (*const locks[])(pthread_mutex_t *) = {[UNLESS_BUSY] = pthread_mutex_trylock,
                                                  [ALL] = pthread_mutex_lock,
                                                  [BLOCKING] = collector_outwait};

static void close_batches(enum which which)
{
	for (struct stream_timer *timer = timers_begin(); timer < timers_end(); timer++) {
		if (!LOAD(timer->open) || locks[which](&timer->mutex) != 0)
			continue;
		if (!timer->frozen && (which != BLOCKING || timer->blocking))
			batches_close_late(timer, now());
		timer_release(timer);
	}
}

void throttle_before_wait(void)
{
	if (timers_begin() == timers_end())
		return;
	close_batches(UNLESS_BUSY);
	progress_synchronise();
}

void throttle_before_capture(void)
{
	close_batches(ALL);
}

/* This is the last moment at which an event on the legacy stream orders nothing. */
static void count_blocking_stream(void)
{
	ADD(blocking_streams, 1);
	close_batches(ALL);
}

void throttle_before_launch(CUstream stream)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	if (stream == CU_STREAM_PER_THREAD)
		pthread_once(&once, count_blocking_stream);
	/* An end that a blocking stream got after this launch would wait for it. */
	else if (stream_is_legacy(stream) && LOAD(blocking_streams))
		close_batches(BLOCKING);
}

static CUresult created(CUresult result, unsigned flags)
{
	if (result == CUDA_SUCCESS && !(flags & CU_STREAM_NON_BLOCKING))
		count_blocking_stream();
	return result;
}

HOOK(cuStreamCreate, created(real(out, flags), flags), CUstream *out, unsigned flags)
HOOK(cuStreamCreateWithPriority, created(real(out, flags, priority), flags), CUstream *out,
     unsigned flags, int priority)

static CUresult destroy(CUresult (*real)(CUstream), CUstream stream)
{
	bool blocking = stream_is_blocking(stream);
	struct stream_timer *timer = timer_find(stream);

	if (timer) {
		batches_close_late(timer, now());
		timer_retire(timer);
		timer_release(timer);
	}

	CUresult result = real(stream);
	unsigned count = LOAD(blocking_streams);

	/* The driver's private tables can make a stream that we have not counted. */
	while (result == CUDA_SUCCESS && blocking && count &&
	       !SWAP_IF(blocking_streams, &count, count - 1))
		;
	return result;
}

HOOK(cuStreamDestroy, destroy(real, stream), CUstream stream)
HOOK(cuStreamDestroy_v2, destroy(real, stream), CUstream stream)

static void discard(struct stream_timer *timer, bool context_is_gone)
{
	batches_abandon(timer);
	timer_discard(timer, context_is_gone);
}

static bool belongs(const struct stream_timer *timer, unsigned gpu, unsigned context)
{
	return timer->context && timer->gpu == gpu && timer->context_id == context;
}

void throttle_context_ending(unsigned gpu, unsigned context)
{
	for (struct stream_timer *timer = timers_begin(); timer < timers_end(); timer++) {
		pthread_mutex_lock(&timer->mutex);
		if (belongs(timer, gpu, context)) {
			batches_close_late(timer, now());
			batches_collect(timer);
			timer->frozen = true;
		}
		timer_release(timer);
	}
}

void throttle_context_ended(unsigned gpu, unsigned context, bool gone)
{
	for (struct stream_timer *timer = timers_begin(); timer < timers_end(); timer++) {
		pthread_mutex_lock(&timer->mutex);
		if (belongs(timer, gpu, context) && gone)
			discard(timer, true);
		else if (belongs(timer, gpu, context))
			timer->frozen = false;
		timer_release(timer);
	}
}

void throttle_forget_streams(void)
{
	for (struct stream_timer *timer = timers_begin(); timer < timers_end(); timer++) {
		pthread_mutex_lock(&timer->mutex);
		if (!timer->frozen)
			discard(timer, false);
		timer_release(timer);
	}
}
