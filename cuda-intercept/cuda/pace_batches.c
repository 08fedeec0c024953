#include "cuda/pace_batches.h"

#include "cuda/pace_pulse.h"

/* A batch is at most this much work, and this many launches. */
#define BATCH_TIME MILLISECOND
#define BATCH_LAUNCHES 32

/* A batch is queued when the work ahead of it falls to this. */
#define LEAD (3 * MILLISECOND)
/* But one batch of kernels shorter than this never keeps the next out. */
#define LONG_KERNEL (10 * MILLISECOND)

/*
 * On a host so busy that a stream runs dry while its thread waits for room, batches
 * and their lead are stretched, up to this many times, and shrink a step in each RESPITE.
 */
#define MOST_STRETCH 4
#define RESPITE (1000 * MILLISECOND)

unsigned blocking_streams;

static struct batch *nth(struct track *track, unsigned n)
{
	return &track->batches[(track->first + n) % RING];
}

static struct batch *last(struct track *track)
{
	return nth(track, track->count - 1);
}

/* The estimate for the queued batches from the nth on. */
static int64_t work_from(const struct track *track, unsigned n)
{
	int64_t launches = 0;

	for (; n < track->count; n++)
		launches += track->batches[(track->first + n) % RING].launches;
	return launches * track->estimate;
}

int64_t batches_due(const struct track *track)
{
	return track->started + work_from(track, 0);
}

bool batches_have_room(const struct track *track, int64_t time)
{
	int64_t lead = LEAD * track->stretch;

	if (!track->count || !track->estimate)
		return !track->count;
	if (track->count == 1 && track->estimate < LONG_KERNEL)
		return true;
	return track->count < DEPTH && work_from(track, 1) <= lead &&
	       batches_due(track) - time <= lead;
}

void batches_adapt(struct track *track, int64_t time)
{
	if (!track->count && track->estimate) {
		track->stretch += track->stretch < MOST_STRETCH;
		track->stretched = time;
	} else if (time - track->stretched > RESPITE) {
		track->stretch -= track->stretch > 1;
		track->stretched = time;
	}
}

int64_t batches_pause(const struct track *track)
{
	if (!track->count || !track->estimate)
		return 4 * GAP;
	return clamp(work_from(track, 0) / 4, GAP, MILLISECOND);
}

int64_t batches_patience(const struct track *track)
{
	return 1000 * MILLISECOND + 2 * track->estimate;
}

static void record(struct track *track, CUevent event)
{
	if (!event || driver.cuEventRecord(event, track->stream) != CUDA_SUCCESS)
		last(track)->lost = true;
}

static void close_now(struct track *track)
{
	record(track, last(track)->end);
	last(track)->late = 0;
	last(track)->marked = false;
	STORE(track->open, false);
}

void batches_open(struct track *track, int64_t time)
{
	bool chained = track->count && !last(track)->lost && !last(track)->marked;

	if (!track->count)
		track->started = time;
	track->solo = !track->count && time - track->launched > GAP;
	track->launched = time;
	STORE(track->count, track->count + 1);
	STORE(track->open, true);

	struct batch *batch = last(track);

	*batch = (struct batch){.begin = batch->begin,
	                        .end = batch->end,
	                        .mark = batch->mark,
	                        .opened = time,
	                        .chained = chained};
	pulse_begin(track->gpu, time);
	if (!chained)
		record(track, batch->begin);
}

void batches_reopen(struct track *track)
{
	track->solo = true;
	STORE(track->open, true);
}

bool batches_join(struct track *track, int64_t time)
{
	if (track->open && time - track->launched > GAP && time > batches_due(track))
		batches_close_late(track, time);
	if (track->open)
		track->launched = time;
	return track->open;
}

/*
 * No other thread can name a per-thread stream, or may use a green context. And an event
 * on the legacy stream would make later work on blocking streams wait for earlier work.
 * On those streams a mark follows each launch, in case the batch is never filled.
 */
static bool may_end_late(const struct track *track)
{
	return track->stream != CU_STREAM_PER_THREAD && !track->green &&
	       !(stream_is_legacy(track->stream) && LOAD(blocking_streams));
}

void batches_count(struct track *track)
{
	struct batch *batch = last(track);

	batch->marked = !may_end_late(track);
	if (++batch->launches >= track->limit || track->solo)
		close_now(track);
	else if (batch->marked)
		record(track, batch->mark);
}

void batches_cover(struct track *track)
{
	if (!track->count)
		batches_open(track, now());
	close_now(track);
}

void batches_close_late(struct track *track, int64_t time)
{
	CUcontext context = track->context;

	if (!track->open)
		return;

	struct batch *batch = last(track);

	STORE(track->open, false);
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
	if (stream_is_live(track->stream))
		record(track, batch->end);
	else
		batch->lost = true;
	batch->lost = batch->lost || !stream_is_live(track->stream);
	if (time - track->launched > GAP && time > batches_due(track))
		batch->late = now() - batch->opened;
	capture_restore(mode);
	driver.cuCtxPopCurrent_v2(&context);
}

/*
 * One slow batch may only have waited out other contexts' turns. After two, the estimate
 * rises at once. It falls slowly, and a batch at most doubles, which keeps queues short.
 */
static void learn(struct track *track, int64_t span, unsigned launches)
{
	int64_t each = span / launches + 1;
	int64_t steady = each < track->latest || !track->latest ? each : track->latest;

	track->latest = each;
	track->estimate = steady > track->estimate ? steady : (track->estimate + steady) / 2;
	if (launches >= track->limit)
		track->limit *= 2;
	track->limit = (unsigned)clamp(BATCH_TIME * track->stretch / track->estimate, 1,
	                               clamp(track->limit, 1, BATCH_LAUNCHES * track->stretch));
}

static void finish_first(struct track *track, int64_t span)
{
	track->first = (track->first + 1) % RING;
	track->started = now();
	STORE(track->count, track->count - 1);
	pulse_finish(track->gpu, span, track->started);
}

static int64_t span_of_first(struct track *track)
{
	struct batch *batch = nth(track, 0);
	CUevent begin = batch->chained ? nth(track, RING - 1)->end : batch->begin;
	float milliseconds;

	/* A mark has no timestamp, but it was passed between two of our looks. */
	if (batch->marked && !batch->lost) {
		int64_t span = clamp(batch->launches * track->estimate,
		                     batch->unfinished - track->started, now() - batch->opened);

		learn(track, span, batch->launches);
		return span;
	}
	if (batch->lost ||
	    driver.cuEventElapsedTime(&milliseconds, begin, batch->end) != CUDA_SUCCESS)
		return now() - track->started;

	int64_t span = milliseconds > 0 ? (int64_t)((double)milliseconds * MILLISECOND) : 0;

	/* Unless the work outlasted it, an end that was recorded late tells nothing of the work. */
	if (batch->late && span <= batch->late + GAP)
		return clamp(batch->launches * track->estimate, 0, span);
	if (batch->launches)
		learn(track, span, batch->launches);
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

void batches_collect(struct track *track)
{
	if (track->count <= track->open)
		return;

	CUstreamCaptureMode mode = capture_relax();

	while (track->count > track->open && has_finished(nth(track, 0)))
		finish_first(track, span_of_first(track));
	capture_restore(mode);
}

void batches_abandon(struct track *track)
{
	STORE(track->open, false);
	while (track->count)
		finish_first(track, nth(track, 0)->launches * track->estimate);
}
