#include "cuda/pace_streams.h"

#include "cuda/pace_batches.h"

enum which { UNLESS_BUSY, ALL, BLOCKING };

static void close_batches(enum which which)
{
	for (struct track *track = tracks_begin(); track < tracks_end(); track++) {
		if (!LOAD(track->open) ||
		    (which == ALL ? pthread_mutex_lock : pthread_mutex_trylock)(&track->mutex) != 0)
			continue;
		if (!track->frozen && (which != BLOCKING || track->blocking))
			batches_close_late(track, now());
		track_release(track);
	}
}

void pace_before_wait(void)
{
	close_batches(UNLESS_BUSY);
}

/* This is the last moment at which an event on the legacy stream orders nothing. */
static void count_blocking_stream(void)
{
	ADD(blocking_streams, 1);
	close_batches(ALL);
}

void pace_before_launch(CUstream stream)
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

CUresult cuStreamCreate(CUstream *out, unsigned flags)
{
	return created(driver.cuStreamCreate(out, flags), flags);
}

CUresult cuStreamCreateWithPriority(CUstream *out, unsigned flags, int priority)
{
	return created(driver.cuStreamCreateWithPriority(out, flags, priority), flags);
}

/* An event that the helper recorded during the capture would be lost, or would break it. */
/* NOLINTBEGIN(bugprone-macro-parentheses): arguments brings its own. */
#define HOOK(name, arguments, ...)                                                                 \
	CUresult name(__VA_ARGS__)                                                                 \
	{                                                                                          \
		close_batches(ALL);                                                                \
		return driver.name arguments;                                                      \
	}
/* NOLINTEND(bugprone-macro-parentheses) */
#define HOOKS(name, ...) HOOK(name, __VA_ARGS__) HOOK(name##_ptsz, __VA_ARGS__)

HOOKS(cuStreamBeginCapture, (stream), CUstream stream)
HOOKS(cuStreamBeginCapture_v2, (stream, mode), CUstream stream, CUstreamCaptureMode mode)
HOOKS(cuStreamBeginCaptureToCig, (stream, params), CUstream stream,
      CUstreamCigCaptureParams *params)
HOOKS(cuStreamBeginCaptureToGraph, (stream, graph, nodes, edges, count, mode), CUstream stream,
      CUgraph graph, const CUgraphNode *nodes, const CUgraphEdgeData *edges, size_t count,
      CUstreamCaptureMode mode)
HOOKS(cuStreamBeginRecaptureToGraph, (stream, mode, graph, callback, data), CUstream stream,
      CUstreamCaptureMode mode, CUgraph graph, void *callback, void *data)

static CUresult destroy(CUresult (*real)(CUstream), CUstream stream)
{
	bool blocking = stream_is_blocking(stream);
	struct track *track = track_find(stream);

	if (track) {
		batches_close_late(track, now());
		track_retire(track);
		track_release(track);
	}

	CUresult result = real(stream);
	unsigned count = LOAD(blocking_streams);

	/* The driver's private tables can make a stream that we have not counted. */
	while (result == CUDA_SUCCESS && blocking && count &&
	       !SWAP_IF(blocking_streams, &count, count - 1))
		;
	return result;
}

CUresult cuStreamDestroy(CUstream stream)
{
	return destroy(driver.cuStreamDestroy, stream);
}

CUresult cuStreamDestroy_v2(CUstream stream)
{
	return destroy(driver.cuStreamDestroy_v2, stream);
}

static void discard(struct track *track, bool context_is_gone)
{
	batches_abandon(track);
	track_discard(track, context_is_gone);
}

static bool belongs(const struct track *track, unsigned gpu, unsigned context)
{
	return track->context && track->gpu == gpu && track->context_id == context;
}

void pace_context_ending(unsigned gpu, unsigned context)
{
	for (struct track *track = tracks_begin(); track < tracks_end(); track++) {
		pthread_mutex_lock(&track->mutex);
		if (belongs(track, gpu, context)) {
			batches_close_late(track, now());
			batches_collect(track);
			track->frozen = true;
		}
		track_release(track);
	}
}

void pace_context_ended(unsigned gpu, unsigned context, bool gone)
{
	for (struct track *track = tracks_begin(); track < tracks_end(); track++) {
		pthread_mutex_lock(&track->mutex);
		if (belongs(track, gpu, context) && gone)
			discard(track, true);
		else if (belongs(track, gpu, context))
			track->frozen = false;
		track_release(track);
	}
}

void pace_forget_streams(void)
{
	for (struct track *track = tracks_begin(); track < tracks_end(); track++) {
		pthread_mutex_lock(&track->mutex);
		if (!track->frozen)
			discard(track, false);
		track_release(track);
	}
}
