#include "cuda/compute/batches.h"

#include "common/share.h"
#include "cuda/compute/progress.h"

/* A batch is at most this much work, and this many launches. */
#define BATCH_TIME MILLISECOND
#define BATCH_LAUNCHES 32

/* A batch is queued when the work ahead of it falls to this. */
#define LEAD (3 * MILLISECOND)
/* But one batch of kernels shorter than this never keeps the next out. */
#define LONG_KERNEL (10 * MILLISECOND)

/*
 * On a host so busy that a stream runs dry while its thread waits for room, batches
 * and their lead are stretched, up to this many times, and shrink a step in each SHRINK_PERIOD.
 */
#define MOST_STRETCH 4
#define SHRINK_PERIOD (1000 * MILLISECOND)

/*
 * Below a tenant of higher priority, all that is queued delays its next request. So a
 * batch is this long, and is queued only when the one before it has this long to go.
 */
#define SHORT_BATCH_TIME (400 * MICROSECOND)
#define SHORT_LEAD (300 * MICROSECOND)

unsigned blocking_streams;

static bool is_short(const struct stream_timer *timer)
{
	return LOAD(share.limits->gpus[timer->gpu].short_queue);
}

static struct batch *nth(struct stream_timer *timer, unsigned n)
{
	return &timer->batches[(timer->first + n) % RING];
}

static struct batch *last(struct stream_timer *timer)
{
	return nth(timer, timer->count - 1);
}

/* The estimate for the queued batches from the nth on. */
static int64_t work_from(const struct stream_timer *timer, unsigned n)
{
	int64_t launches = 0;

	for (; n < timer->count; n++)
		launches += timer->batches[(timer->first + n) % RING].launches;
	return launches * timer->estimate;
}

int64_t batches_due(const struct stream_timer *timer)
{
	return timer->started + work_from(timer, 0);
}

bool batches_have_room(const struct stream_timer *timer, int64_t time)
{
	int64_t lead = LEAD * timer->stretch;

	if (!timer->count || !timer->estimate)
		return !timer->count;
	if (is_short(timer))
		return timer->count < DEPTH && work_from(timer, 1) < SHORT_LEAD &&
		       batches_due(timer) - time <= SHORT_LEAD;
	if (timer->count == 1 && timer->estimate < LONG_KERNEL)
		return true;
	return timer->count < DEPTH && work_from(timer, 1) <= lead &&
	       batches_due(timer) - time <= lead;
}

void batches_adapt(struct stream_timer *timer, int64_t time)
{
	if (!timer->count && timer->estimate) {
		timer->stretch += timer->stretch < MOST_STRETCH;
		timer->stretched = time;
	} else if (time - timer->stretched > SHRINK_PERIOD) {
		timer->stretch -= timer->stretch > 1;
		timer->stretched = time;
	}
}

int64_t batches_pause(const struct stream_timer *timer, int64_t time)
{
	if (!timer->count || !timer->estimate)
		return 4 * GAP;
	if (is_short(timer))
		return clamp(batches_due(timer) - time - SHORT_LEAD, GAP, MILLISECOND);
	return clamp(work_from(timer, 0) / 4, GAP, MILLISECOND);
}

int64_t batches_timeout(const struct stream_timer *timer)
{
	return 1000 * MILLISECOND + 2 * work_from(timer, 0);
}

static void record(struct stream_timer *timer, CUevent event)
{
	if (!event || driver.cuEventRecord(event, timer->stream) != CUDA_SUCCESS)
		last(timer)->lost = true;
}

static void close_now(struct stream_timer *timer)
{
	record(timer, last(timer)->end);
	last(timer)->late = 0;
	last(timer)->marked = false;
	STORE(timer->open, false);
}

void batches_open(struct stream_timer *timer, int64_t time)
{
	bool chained = timer->count && !last(timer)->lost && !last(timer)->marked;

	if (!timer->count)
		timer->started = time;
	timer->solo = !timer->count && time - timer->launched > GAP;
	timer->launched = time;
	STORE(timer->count, timer->count + 1);
	STORE(timer->open, true);

	struct batch *batch = last(timer);

	*batch = (struct batch){.begin = batch->begin,
	                        .end = batch->end,
	                        .mark = batch->mark,
	                        .opened = time,
	                        .chained = chained};
	progress_begin(timer->gpu, time);
	if (!chained)
		record(timer, batch->begin);
}

void batches_reopen(struct stream_timer *timer)
{
	timer->solo = true;
	STORE(timer->open, true);
}

bool batches_join(struct stream_timer *timer, int64_t time)
{
	if (timer->open && time - timer->launched > GAP && time > batches_due(timer))
		batches_close_late(timer, time);
	if (timer->open)
		timer->launched = time;
	return timer->open;
}

/*
 * No other thread can name a per-thread stream, or may use a green context. And an event
 * on the legacy stream would make later work on blocking streams wait for earlier work.
 * On those streams a mark follows each launch, in case the batch is never filled.
 */
static bool may_end_late(const struct stream_timer *timer)
{
	return timer->stream != CU_STREAM_PER_THREAD && !timer->green &&
	       !(stream_is_legacy(timer->stream) && LOAD(blocking_streams));
}

void batches_count(struct stream_timer *timer)
{
	struct batch *batch = last(timer);

	batch->marked = !may_end_late(timer);
	if (++batch->launches >= timer->limit || timer->solo)
		close_now(timer);
	else if (batch->marked)
		record(timer, batch->mark);
}

void batches_cover(struct stream_timer *timer)
{
	if (!timer->count)
		batches_open(timer, now());
	close_now(timer);
}

static void record_late_end(struct stream_timer *timer, int64_t time)
{
	CUcontext context = timer->context;
	struct batch *batch = last(timer);

	if (batch->marked)
		return;
	if (driver.cuCtxPushCurrent_v2(context) != CUDA_SUCCESS) {
		batch->lost = true;
		return;
	}

	CUstreamCaptureMode mode = capture_relax();

	/*
	 * Batches are closed before a capture begins, but a stream can also be drawn into
	 * one at any moment. Recording is harmless then, unlike querying it or the event.
	 */
	if (stream_is_live(timer->stream))
		record(timer, batch->end);
	else
		batch->lost = true;
	batch->lost = batch->lost || !stream_is_live(timer->stream);
	if (time - timer->launched > GAP && time > batches_due(timer))
		batch->late = now() - batch->opened;
	capture_restore(mode);
	driver.cuCtxPopCurrent_v2(&context);
}

/* It is open until its end is recorded, so that no launch on the legacy stream gets in between. */
void batches_close_late(struct stream_timer *timer, int64_t time)
{
	if (!timer->open)
		return;
	record_late_end(timer, time);
	STORE(timer->open, false);
}

/*
 * One slow batch may only have waited out other contexts' turns. After two, the estimate
 * rises at once. It falls slowly, and a batch at most doubles, which keeps queues short.
 */
static void learn(struct stream_timer *timer, int64_t span, unsigned launches)
{
	int64_t each = span / launches + 1;
	int64_t steady = each < timer->latest || !timer->latest ? each : timer->latest;

	timer->latest = each;
	timer->estimate = steady > timer->estimate ? steady : (timer->estimate + steady) / 2;
	if (launches >= timer->limit)
		timer->limit *= 2;

	int64_t time = is_short(timer) ? SHORT_BATCH_TIME : BATCH_TIME * timer->stretch;

	timer->limit = (unsigned)clamp(time / timer->estimate, 1,
	                               clamp(timer->limit, 1, BATCH_LAUNCHES * timer->stretch));
}

static void finish_first(struct stream_timer *timer, int64_t span)
{
	timer->first = (timer->first + 1) % RING;
	timer->started = now();
	STORE(timer->count, timer->count - 1);
	progress_finish(timer->gpu, span, timer->started);
}

static int64_t span_of_first(struct stream_timer *timer)
{
	struct batch *batch = nth(timer, 0);
	CUevent begin = batch->chained ? nth(timer, RING - 1)->end : batch->begin;
	float milliseconds;

	/* A mark has no timestamp, but it was passed between two of our looks. */
	if (batch->marked && !batch->lost) {
		int64_t span = clamp(batch->launches * timer->estimate,
		                     batch->unfinished - timer->started, now() - batch->opened);

		learn(timer, span, batch->launches);
		return span;
	}
	if (batch->lost ||
	    driver.cuEventElapsedTime(&milliseconds, begin, batch->end) != CUDA_SUCCESS)
		return now() - timer->started;

	int64_t span = milliseconds > 0 ? (int64_t)((double)milliseconds * MILLISECOND) : 0;

	/* Unless the work outlasted it, an end that was recorded late tells nothing of the work. */
	if (batch->late && span <= batch->late + GAP)
		return clamp(batch->launches * timer->estimate, 0, span);
	if (batch->launches)
		learn(timer, span, batch->launches);
	return span;
}

static bool has_finished(struct batch *batch)
{
	int64_t time = batch->marked ? now() : 0;

	if (batch->lost ||
	    driver.cuEventQuery(batch->marked ? batch->mark : batch->end) != CUDA_ERROR_NOT_READY)
		return true;
	batch->unfinished = time;
	return false;
}

void batches_collect(struct stream_timer *timer)
{
	if (timer->count <= timer->open)
		return;

	CUstreamCaptureMode mode = capture_relax();

	while (timer->count > timer->open && has_finished(nth(timer, 0)))
		finish_first(timer, span_of_first(timer));
	capture_restore(mode);
}

void batches_abandon(struct stream_timer *timer)
{
	STORE(timer->open, false);
	while (timer->count)
		finish_first(timer, nth(timer, 0)->launches * timer->estimate);
}
