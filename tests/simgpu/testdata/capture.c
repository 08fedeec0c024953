#include "scenario.h"

static CUstream capturing(unsigned flags, CUstreamCaptureMode mode)
{
	CUstream stream = new_stream(flags);

	OK(cuStreamBeginCapture(stream, mode));
	return stream;
}

static CUresult end(CUstream stream)
{
	CUgraph graph;

	return cuStreamEndCapture(stream, &graph);
}

SCENARIO(a_captured_launch_only_records)
{
	CUfunction f = kernel("any");
	CUstream side = new_stream(0), stream = capturing(0, CU_STREAM_CAPTURE_MODE_GLOBAL);
	CUstreamCaptureStatus status;
	CUgraph graph;
	size_t nodes;

	OK(launch(f, stream, HOUR));
	OK(cuStreamWaitEvent(side, record(stream), 0));
	OK(cuStreamIsCapturing(side, &status));
	EQUAL(status, CU_STREAM_CAPTURE_STATUS_ACTIVE);
	FAILS(cuStreamIsCapturing(NULL, &status), STREAM_CAPTURE_IMPLICIT);
	OK(launch(f, side, HOUR));
	OK(cuStreamWaitEvent(stream, record(side), 0));
	OK(cuStreamEndCapture(stream, &graph));
	OK(cuGraphGetNodes(graph, NULL, &nodes));
	EQUAL(nodes, 2);
	OK(cuStreamQuery(NULL));
}

#define BREAKS(flags, call, error)                                                                 \
	do {                                                                                       \
		CUstream stream = capturing(flags, CU_STREAM_CAPTURE_MODE_GLOBAL);                 \
		FAILS(call, error);                                                                \
		FAILS(launch(f, stream, 0), STREAM_CAPTURE_INVALIDATED);                           \
		FAILS(end(stream), STREAM_CAPTURE_INVALIDATED);                                    \
	} while (0)

SCENARIO(calls_that_cannot_be_captured_break_the_capture)
{
	CUfunction f = kernel("any");
	CUevent before = record(NULL);
	CUdeviceptr address;

	BREAKS(0, cuStreamSynchronize(stream), STREAM_CAPTURE_UNSUPPORTED);
	BREAKS(CU_STREAM_NON_BLOCKING, cuCtxSynchronize(), STREAM_CAPTURE_UNSUPPORTED);
	BREAKS(CU_STREAM_NON_BLOCKING, cuCtxRecordEvent(primary, before),
	       STREAM_CAPTURE_UNSUPPORTED);
	BREAKS(0, cuMemAlloc(&address, 1), STREAM_CAPTURE_UNSUPPORTED);
	BREAKS(0, cuEventQuery(before), STREAM_CAPTURE_UNSUPPORTED);
	BREAKS(0, cuEventQuery(record(stream)), CAPTURED_EVENT);
	BREAKS(0, cuEventRecord(before, NULL), STREAM_CAPTURE_IMPLICIT);
	BREAKS(0, cuStreamWaitEvent(stream, before, 0), STREAM_CAPTURE_ISOLATION);
	FAILS(cuStreamBeginCapture(NULL, CU_STREAM_CAPTURE_MODE_GLOBAL),
	      STREAM_CAPTURE_UNSUPPORTED);

	CUstream side = new_stream(0), stream = capturing(0, CU_STREAM_CAPTURE_MODE_GLOBAL);

	OK(cuStreamWaitEvent(side, record(stream), 0));
	OK(launch(f, side, 0));
	FAILS(end(stream), STREAM_CAPTURE_UNJOINED);
}

static CUevent finished;

static void *query_in_mode(void *mode)
{
	OK(cuThreadExchangeStreamCaptureMode(mode));
	return (void *)(uintptr_t)cuEventSynchronize(finished);
}

static CUresult capture_beside_thread(CUstreamCaptureMode own, CUstreamCaptureMode threads)
{
	CUstream stream = capturing(0, own);
	pthread_t thread;
	void *result;

	EQUAL(pthread_create(&thread, NULL, query_in_mode, &threads), 0);
	EQUAL(pthread_join(thread, &result), 0);

	CUresult ended = end(stream);

	EQUAL(!result, !ended);
	return ended;
}

SCENARIO(a_helper_thread_breaks_a_global_capture_unless_it_is_relaxed)
{
	finished = record(NULL);
	FAILS(capture_beside_thread(CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_GLOBAL),
	      STREAM_CAPTURE_INVALIDATED);
	OK(capture_beside_thread(CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_RELAXED));
	OK(capture_beside_thread(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
	                         CU_STREAM_CAPTURE_MODE_GLOBAL));
}
