#include "cuda/pace_streams.h"

#include "cuda/pace_batches.h"

static void close_batches(bool surely)
{
	for (struct track *track = tracks_begin(); track < tracks_end(); track++) {
		if (!LOAD(track->open) ||
		    (surely ? pthread_mutex_lock : pthread_mutex_trylock)(&track->mutex) != 0)
			continue;
		if (!track->frozen)
			batches_close_late(track, now());
		track_release(track);
	}
}

void pace_before_wait(void)
{
	close_batches(false);
}

/* An event that the helper recorded on the legacy stream would break the capture. */
/* NOLINTBEGIN(bugprone-macro-parentheses): arguments brings its own. */
#define HOOK(name, arguments, ...)                                                                 \
	CUresult name(__VA_ARGS__)                                                                 \
	{                                                                                          \
		close_batches(true);                                                               \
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

static CUresult destroy(CUresult (*real)(CUstream), CUstream stream)
{
	struct track *track = track_find(stream);

	if (track) {
		batches_close_late(track, now());
		track_retire(track);
		track_release(track);
	}
	return real(stream);
}

CUresult cuStreamDestroy(CUstream stream)
{
	return destroy(driver.cuStreamDestroy, stream);
}

CUresult cuStreamDestroy_v2(CUstream stream)
{
	return destroy(driver.cuStreamDestroy_v2, stream);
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
			track_discard(track, true);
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
			track_discard(track, false);
		track_release(track);
	}
}
