#include "cuda/compute/batches.h"

#include "common/share.h"
#include "cuda/compute/gate.h"
#include "cuda/compute/progress.h"

#include <stdlib.h>

/* A batch is at most this much work, and this many launches. */
#define BATCH_TIME MILLISECOND
#define BATCH_LAUNCHES 32

/* A batch is queued when the work ahead of it falls to this, and to fewer launches than that. */
#define LEAD (3 * MILLISECOND)
#define LEAD_LAUNCHES (3L * BATCH_LAUNCHES)
/* But one batch of kernels shorter than this never keeps the next out. */
#define LONG_KERNEL (10 * MILLISECOND)

/*
 * A stream that runs dry after its launches have waited for room has lost time by that, so all
 * four figures are stretched, as far as the limiter allows. They double if the program had work
 * on the CPU to do meanwhile. If a busy host woke it too late, they grow a step, up to
 * BUSY_STRETCH. They shrink a step in each SHRINK_PERIOD.
 */
#define BUSY_STRETCH 4
#define SHRINK_PERIOD (1000 * MILLISECOND)

/* About how long a GPU stays with one context while others wait. */
#define TURN MILLISECOND
#define SHORTEST_PAUSE (50 * MICROSECOND)

/*
 * Below a tenant of higher priority, all that is queued delays its next request. So a
 * batch is this long, and is queued only when the one before it has this long to go.
 */
#define SHORT_BATCH_TIME (400 * MICROSECOND)
#define SHORT_LEAD (300 * MICROSECOND)
/* A program's kernels differ, so there any launch may be as slow as the slowest in this long. */
#define SLOWEST_PERIOD (2000 * MILLISECOND)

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

static int64_t launches_from(const struct stream_timer *timer, unsigned n)
{
	int64_t launches = 0;

	for (; n < timer->count; n++)
		launches += timer->batches[(timer->first + n) % RING].launches;
	return launches;
}

/* The estimate for the queued batches from the nth on. */
static int64_t work_from(const struct stream_timer *timer, unsigned n)
{
	return launches_from(timer, n) * timer->estimate;
}

int64_t batches_due(const struct stream_timer *timer)
{
	return timer->started + work_from(timer, 0);
}

static int64_t stretch_of(const struct stream_timer *timer)
{
	int64_t allowed = LOAD(share.limits->gpus[timer->gpu].queue_time) * MICROSECOND;

	return clamp(allowed ? allowed / LEAD : BUSY_STRETCH, 1, timer->stretch);
}

bool batches_have_room(const struct stream_timer *timer, int64_t time)
{
	int64_t lead = is_short(timer) ? SHORT_LEAD : LEAD * stretch_of(timer);

	if (!timer->count || !timer->estimate)
		return !timer->count;
	if (!is_short(timer) && timer->count == 1 && timer->estimate < LONG_KERNEL)
		return true;
	if (is_short(timer) && launches_from(timer, 1) * timer->slowest > lead)
		return false;
	return timer->count < DEPTH &&
	       launches_from(timer, 0) < LEAD_LAUNCHES * stretch_of(timer) &&
	       work_from(timer, 1) <= lead && batches_due(timer) - time <= lead;
}

static void adapt(struct stream_timer *timer, int64_t time)
{
	if (timer->crowded && !timer->count) {
		if (timer->crowded < timer->launched)
			timer->stretch = 2 * stretch_of(timer);
		else
			timer->stretch += timer->stretch < BUSY_STRETCH;
		timer->stretched = time;
		timer->crowded = 0;
	} else if (time - timer->stretched > SHRINK_PERIOD) {
		timer->stretch -= timer->stretch > 1;
		timer->stretched = time;
	}
}

static void weigh(struct stream_timer *timer, struct batch *batch)
{
	if (!batch->heavy)
		progress_weigh(timer->gpu);
	batch->heavy = true;
}

int64_t batches_crowd(struct stream_timer *timer, int64_t time)
{
	if (!timer->count || !timer->estimate)
		return 4 * SHORTEST_PAUSE;
	timer->crowded = time;
	weigh(timer, last(timer));
	if (is_short(timer) && llabs(batches_due(timer) - time) < 2 * SHORTEST_PAUSE)
		return 0; /* it would run dry during any sleep */
	if (is_short(timer))
		return clamp(batches_due(timer) - time - SHORT_LEAD, SHORTEST_PAUSE, MILLISECOND);
	return clamp(work_from(timer, 0) / 4, SHORTEST_PAUSE, MILLISECOND);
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

	adapt(timer, time);
	if (!timer->count)
		timer->started = time;
	timer->closing = !timer->count && time - timer->launched > GAP;
	timer->launched = time;
	STORE(timer->count, timer->count + 1);
	STORE(timer->open, true);

	struct batch *batch = last(timer);

	*batch = (struct batch){.begin = batch->begin,
	                        .end = batch->end,
	                        .mark = batch->mark,
	                        .opened = time,
	                        .solo = timer->closing,
	                        .chained = chained};
	progress_begin(timer->gpu, time);
	if (batch->solo && timer->solo_span > TURN)
		weigh(timer, batch); /* a program's steps are alike */
	if (!chained)
		record(timer, batch->begin);
}

void batches_reopen(struct stream_timer *timer)
{
	timer->closing = true;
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

void batches_sample(struct stream_timer *timer)
{
	if (!last(timer)->solo && progress_is_light(timer->gpu))
		samples_before_launch(&timer->samples, timer->stream);
}

void batches_count(struct stream_timer *timer)
{
	struct batch *batch = last(timer);

	samples_after_launch(&timer->samples, timer->stream);
	batch->marked = !may_end_late(timer);
	batch->launches++;
	if (!batch->heavy && batches_due(timer) - timer->launched > TURN)
		weigh(timer, batch);
	if (batch->launches >= timer->limit || timer->closing ||
	    timer->launched - batch->opened > 2 * BATCH_TIME)
		close_now(timer);
	else if (batch->marked)
		record(timer, batch->mark);
}

void batches_cover(struct stream_timer *timer)
{
	if (!timer->count)
		batches_open(timer, now());
	weigh(timer, last(timer)); /* its launch cannot be sampled */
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

	int64_t time = is_short(timer) ? SHORT_BATCH_TIME : BATCH_TIME * stretch_of(timer);

	if (is_short(timer) && timer->slowest > timer->estimate)
		time = time * timer->estimate / timer->slowest;
	timer->limit = (unsigned)clamp(time / timer->estimate, 1,
	                               clamp(timer->limit, 1, BATCH_LAUNCHES * stretch_of(timer)));
}

/* Behind a closed gate, a batch has waited out the turns of whoever goes first. */
static void learn_slowest(struct stream_timer *timer, int64_t each)
{
	int64_t time = now();

	if (gate_is_closed(timer->gpu) ||
	    (each < timer->slowest / 2 && time - timer->slowest_at < SLOWEST_PERIOD))
		return;
	timer->slowest = each;
	timer->slowest_at = time;
}

static void finish_first(struct stream_timer *timer, int64_t span)
{
	bool heavy = nth(timer, 0)->heavy;

	timer->first = (timer->first + 1) % RING;
	timer->started = now();
	STORE(timer->count, timer->count - 1);
	progress_finish(timer->gpu, span, heavy, timer->started);
}

/* Gives how long the first batch took, and whether that says anything of its launches. */
static int64_t span_of_first(struct stream_timer *timer, bool *measured)
{
	struct batch *batch = nth(timer, 0);
	CUevent begin = batch->chained ? nth(timer, RING - 1)->end : batch->begin;
	float milliseconds;

	/* A mark has no timestamp, but it was passed between two of our looks. */
	*measured = batch->marked && !batch->lost;
	if (*measured)
		return clamp(batch->launches * timer->estimate, batch->unfinished - timer->started,
		             now() - batch->opened);
	if (batch->lost ||
	    driver.cuEventElapsedTime(&milliseconds, begin, batch->end) != CUDA_SUCCESS)
		return now() - timer->started;

	int64_t span = milliseconds > 0 ? (int64_t)((double)milliseconds * MILLISECOND) : 0;

	/* Unless the work outlasted it, an end that was recorded late tells nothing of the work. */
	*measured = !batch->late || span > batch->late + SHORTEST_PAUSE;
	return *measured || progress_is_light(timer->gpu)
	           ? span
	           : clamp(batch->launches * timer->estimate, 0, span);
}

static int64_t work_of_first(struct stream_timer *timer)
{
	struct batch *batch = nth(timer, 0);
	bool measured;
	int64_t span = span_of_first(timer, &measured);
	bool has_gaps = !batch->solo && progress_is_light(timer->gpu);
	int64_t work = has_gaps ? samples_work_in(&timer->samples, span) : span;

	if (batch->solo)
		timer->solo_span = span;
	if (measured && batch->launches && is_short(timer))
		learn_slowest(timer, span / batch->launches);
	if (has_gaps && timer->samples.each)
		span = clamp(batch->launches * timer->samples.each, 0, span);
	if ((measured || has_gaps) && batch->launches)
		learn(timer, span, batch->launches);
	return work;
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
		finish_first(timer, work_of_first(timer));
	capture_restore(mode);
	if (timer->count > timer->open &&
	    now() - timer->started > nth(timer, 0)->launches * timer->estimate + OVERDUE)
		weigh(timer, nth(timer, 0));
}

void batches_abandon(struct stream_timer *timer)
{
	STORE(timer->open, false);
	while (timer->count)
		finish_first(timer, nth(timer, 0)->launches * timer->estimate);
}
