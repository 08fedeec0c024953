/* Stream capture, and the calls that break it. */
#include "work.h"

enum { STATUS_NONE, STATUS_ACTIVE, STATUS_INVALIDATED };

struct capture {
	uint64_t id;
	int mode;
	pthread_t thread;
	bool broken, owns_graph;
	struct graph *graph;
	unsigned seats;
	struct stream *streams[CAPTURE_SEATS]; /* the first is where it began */
	struct progress seen[CAPTURE_SEATS];
	LIST_ENTRY(capture) link;
};

unsigned capture_count;
static LIST_HEAD(, capture) captures;
static __thread int thread_mode = CAPTURE_GLOBAL;

static CUresult spoil(struct capture *capture, CUresult error)
{
	if (capture)
		capture->broken = true;
	return error;
}

static struct capture *capture_of(const struct event *event)
{
	for (struct capture *capture = LIST_FIRST(&captures); capture;
	     capture = LIST_NEXT(capture, link))
		if (capture->id == event->capture_id)
			return capture;
	return NULL;
}

/* With `blocking`, only streams that the legacy stream waits for count. */
static bool reaches(const struct capture *capture, const struct context *context, bool blocking)
{
	for (unsigned i = 0; i < capture->seats; i++) {
		const struct stream *stream = capture->streams[i];

		if (stream && stream->object.context == context &&
		    !(blocking && stream->flags & CU_STREAM_NON_BLOCKING))
			return true;
	}
	return false;
}

CUresult capture_forbid_unsafe_call(void)
{
	CUresult result = CUDA_SUCCESS;

	for (struct capture *capture = LIST_FIRST(&captures); capture;
	     capture = LIST_NEXT(capture, link)) {
		bool forbids =
		    capture->thread == pthread_self()
			? capture->mode != CAPTURE_RELAXED && thread_mode != CAPTURE_RELAXED
			: capture->mode == CAPTURE_GLOBAL && thread_mode == CAPTURE_GLOBAL;

		if (forbids)
			result = spoil(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
	}
	return result;
}

CUresult capture_forbid_stream(struct stream *stream)
{
	return stream->capture ? spoil(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
	                       : CUDA_SUCCESS;
}

static CUresult forbid_in(const struct context *context, bool blocking, CUresult error)
{
	CUresult result = CUDA_SUCCESS;

	for (struct capture *capture = LIST_FIRST(&captures); capture;
	     capture = LIST_NEXT(capture, link))
		if (reaches(capture, context, blocking))
			result = spoil(capture, error);
	return result;
}

CUresult capture_forbid_context(const struct context *context)
{
	return forbid_in(context, false, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

CUresult capture_forbid_legacy(const struct context *context)
{
	return forbid_in(context, true, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
}

CUresult capture_forbid_event(const struct event *event)
{
	return event->capture_id ? spoil(capture_of(event), CUDA_ERROR_CAPTURED_EVENT)
	                         : CUDA_SUCCESS;
}

CUresult capture_add(struct stream *stream, const struct work *work)
{
	struct capture *capture = stream->capture;

	REQUIRE(!capture->broken && object_is(capture->graph, KIND_GRAPH),
	        STREAM_CAPTURE_INVALIDATED);
	graph_add(capture->graph, work);
	capture->seen[stream->seat].of[stream->seat]++;
	return CUDA_SUCCESS;
}

CUresult capture_record(struct stream *stream, struct event *event)
{
	REQUIRE(!stream->capture->broken, STREAM_CAPTURE_INVALIDATED);
	event->capture_id = stream->capture->id;
	event->progress = stream->capture->seen[stream->seat];
	return CUDA_SUCCESS;
}

static void seat(struct capture *capture, struct stream *stream)
{
	stream->capture = capture;
	stream->seat = capture->seats++;
	capture->streams[stream->seat] = stream;
}

/* Waiting for a captured event draws the stream into that capture. */
CUresult capture_await(struct stream *stream, struct event *event)
{
	struct capture *capture = capture_of(event);

	if (!event->capture_id)
		return event->recorded ? spoil(stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION)
		                       : CUDA_SUCCESS;
	REQUIRE(capture, INVALID_VALUE);
	if (stream->capture && stream->capture != capture)
		return spoil(capture, spoil(stream->capture, CUDA_ERROR_STREAM_CAPTURE_MERGE));
	if (stream == &stream->object.context->legacy)
		return spoil(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
	if (!stream->capture) {
		REQUIRE(capture->seats < CAPTURE_SEATS, NOT_SUPPORTED);
		seat(capture, stream);
	}

	uint32_t *seen = capture->seen[stream->seat].of;

	for (int i = 0; i < CAPTURE_SEATS; i++)
		seen[i] = greater(seen[i], event->progress.of[i]);
	return CUDA_SUCCESS;
}

static CUresult begin(CUstream handle, CUgraph graph, int mode)
{
	static uint64_t last_id;
	struct stream *stream;

	ENTER();
	TRY(stream_find(handle, &stream));
	REQUIRE(mode >= CAPTURE_GLOBAL && mode <= CAPTURE_RELAXED, INVALID_VALUE);
	REQUIRE(stream != &stream->object.context->legacy, STREAM_CAPTURE_UNSUPPORTED);
	REQUIRE(!stream->capture, ILLEGAL_STATE);

	struct capture *capture = host_alloc(sizeof(*capture));

	capture->id = ++last_id;
	capture->mode = mode;
	capture->thread = pthread_self();
	capture->owns_graph = !graph;
	capture->graph = graph ? graph : graph_new(KIND_GRAPH);
	seat(capture, stream);
	LIST_INSERT_HEAD(&captures, capture, link);
	capture_count++;
	return CUDA_SUCCESS;
}

STREAM_API(cuStreamBeginCapture, (handle), CUstream handle)
{
	return begin(handle, NULL, CAPTURE_GLOBAL);
}

STREAM_API(cuStreamBeginCapture_v2, (handle, mode), CUstream handle, int mode)
{
	return begin(handle, NULL, mode);
}

STREAM_API(cuStreamBeginCaptureToGraph, (handle, graph, after, edges, count, mode), CUstream handle,
           CUgraph graph, const void *after UNUSED, const void *edges UNUSED, size_t count UNUSED,
           int mode)
{
	REQUIRE(object_is(graph, KIND_GRAPH), INVALID_VALUE);
	return begin(handle, graph, mode);
}

/* From CUDA 13.3. Here the graph is emptied and filled again, and the callback is never called. */
STREAM_API(cuStreamBeginRecaptureToGraph, (handle, mode, graph, callback, data), CUstream handle,
           int mode, CUgraph graph, void *callback UNUSED, void *data UNUSED)
{
	REQUIRE(object_is(graph, KIND_GRAPH), INVALID_VALUE);
	TRY(begin(handle, graph, mode));
	ENTER();
	graph_clear(graph);
	return CUDA_SUCCESS;
}

static void finish(struct capture *capture)
{
	for (unsigned i = 0; i < capture->seats; i++)
		if (capture->streams[i])
			capture->streams[i]->capture = NULL;
	if (capture->owns_graph && object_is(capture->graph, KIND_GRAPH))
		graph_free(capture->graph);
	LIST_REMOVE(capture, link);
	capture_count--;
	free(capture);
}

void capture_abandon(struct stream *stream)
{
	if (stream->capture && stream->seat)
		stream->capture->streams[stream->seat] = NULL;
	else if (stream->capture)
		finish(stream->capture);
}

static CUresult outcome(const struct capture *capture)
{
	REQUIRE(!capture->broken, STREAM_CAPTURE_INVALIDATED);
	for (unsigned i = 0; i < capture->seats; i++)
		REQUIRE(capture->seen[0].of[i] == capture->seen[i].of[i], STREAM_CAPTURE_UNJOINED);
	return CUDA_SUCCESS;
}

STREAM_API(cuStreamEndCapture, (handle, out), CUstream handle, CUgraph *out)
{
	struct stream *stream;

	ENTER();
	TRY(stream_find(handle, &stream));

	struct capture *capture = stream->capture;

	REQUIRE(capture, ILLEGAL_STATE);
	if (stream->seat)
		return spoil(capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
	REQUIRE(capture->mode == CAPTURE_RELAXED || capture->thread == pthread_self(),
	        STREAM_CAPTURE_WRONG_THREAD);

	CUresult result = outcome(capture);

	if (out) {
		*out = result ? NULL : capture->graph;
		capture->owns_graph &= !*out;
	}
	finish(capture);
	return result;
}

/* A node has no dependencies of its own here, so the list of them is always empty. */
STREAM_API(cuStreamGetCaptureInfo_v3, (handle, status, id, graph, after, edges, count),
           CUstream handle, int *status, uint64_t *id, CUgraph *graph, const void **after,
           const void **edges, size_t *count)
{
	struct stream *stream;

	ENTER();
	REQUIRE(status, INVALID_VALUE);
	TRY(stream_find(handle, &stream));

	const struct context *context = stream->object.context;
	const struct capture *own = stream->capture;

	for (struct capture *capture = LIST_FIRST(&captures); capture;
	     capture = LIST_NEXT(capture, link))
		REQUIRE(stream != &context->legacy || !reaches(capture, context, true),
		        STREAM_CAPTURE_IMPLICIT);
	*status = !own ? STATUS_NONE : own->broken ? STATUS_INVALIDATED : STATUS_ACTIVE;
	if (own && id)
		*id = own->id;
	if (own && graph)
		*graph = own->graph;
	if (after)
		*after = NULL;
	if (edges)
		*edges = NULL;
	if (count)
		*count = 0;
	return CUDA_SUCCESS;
}

STREAM_API(cuStreamGetCaptureInfo_v2, (handle, status, id, graph, after, count), CUstream handle,
           int *status, uint64_t *id, CUgraph *graph, const void **after, size_t *count)
{
	return cuStreamGetCaptureInfo_v3(handle, status, id, graph, after, NULL, count);
}

STREAM_API(cuStreamGetCaptureInfo, (handle, status, id), CUstream handle, int *status, uint64_t *id)
{
	return cuStreamGetCaptureInfo_v3(handle, status, id, NULL, NULL, NULL, NULL);
}

STREAM_API(cuStreamIsCapturing, (handle, status), CUstream handle, int *status)
{
	return cuStreamGetCaptureInfo_v3(handle, status, NULL, NULL, NULL, NULL, NULL);
}

API cuThreadExchangeStreamCaptureMode(int *mode)
{
	REQUIRE(mode && *mode >= CAPTURE_GLOBAL && *mode <= CAPTURE_RELAXED, INVALID_VALUE);

	int before = thread_mode;

	thread_mode = *mode;
	*mode = before;
	return CUDA_SUCCESS;
}
