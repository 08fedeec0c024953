/* While the program captures a graph, our own threads keep out of its way. */
#include "cuda/compute/streams.h"
#include "cuda/memory/trimmer.h"

static void beginning(void)
{
	trimmer_begin_capture();
	throttle_before_capture();
}

static CUresult begun(CUresult result)
{
	if (result != CUDA_SUCCESS)
		trimmer_end_capture();
	return result;
}

/* A call that fails may have ended the capture all the same. */
static CUresult ended(CUstream stream, bool was_live, CUresult result)
{
	if (result == CUDA_SUCCESS || (!was_live && stream_is_live(stream)))
		trimmer_end_capture();
	return result;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): arguments brings its own. */
#define BEGIN(name, arguments, ...)                                                                \
	CUresult name(__VA_ARGS__)                                                                 \
	{                                                                                          \
		beginning();                                                                       \
		return begun(driver.name arguments);                                               \
	}
#define END(name, meant, arguments, ...)                                                           \
	CUresult name(__VA_ARGS__)                                                                 \
	{                                                                                          \
		bool was_live = stream_is_live(meant);                                             \
		return ended(meant, was_live, driver.name arguments);                              \
	}
/* NOLINTEND(bugprone-macro-parentheses) */
#define BEGINS(name, ...) BEGIN(name, __VA_ARGS__) BEGIN(name##_ptsz, __VA_ARGS__)
#define ENDS(name, ...)                                                                            \
	END(name, stream, __VA_ARGS__) END(name##_ptsz, per_thread(stream), __VA_ARGS__)

BEGINS(cuStreamBeginCapture, (stream), CUstream stream)
BEGINS(cuStreamBeginCapture_v2, (stream, mode), CUstream stream, CUstreamCaptureMode mode)
BEGINS(cuStreamBeginCaptureToCig, (stream, params), CUstream stream,
       CUstreamCigCaptureParams *params)
BEGINS(cuStreamBeginCaptureToGraph, (stream, graph, nodes, edges, count, mode), CUstream stream,
       CUgraph graph, const CUgraphNode *nodes, const CUgraphEdgeData *edges, size_t count,
       CUstreamCaptureMode mode)
BEGINS(cuStreamBeginRecaptureToGraph, (stream, mode, graph, callback, data), CUstream stream,
       CUstreamCaptureMode mode, CUgraph graph, void *callback, void *data)

ENDS(cuStreamEndCapture, (stream, graph), CUstream stream, CUgraph *graph)
ENDS(cuStreamEndCaptureToCig, (stream), CUstream stream)
