/* Streams, events and graphs. */
#include "runtime.h"

cudaError_t cudaStreamCreate(cudaStream_t *pStream)
{
	IN_CONTEXT(cuStreamCreate, pStream, 0);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned flags)
{
	IN_CONTEXT(cuStreamCreate, pStream, flags);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *pStream, unsigned flags, int priority)
{
	IN_CONTEXT(cuStreamCreateWithPriority, pStream, flags, priority);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
	IN_CONTEXT(cuStreamDestroy, stream);
}

cudaError_t cudaStreamGetPriority(cudaStream_t hStream, int *priority)
{
	IN_CONTEXT(cuStreamGetPriority, hStream, priority);
}

cudaError_t cudaStreamQuery(cudaStream_t stream)
{
	IN_CONTEXT(cuStreamQuery, stream);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
	IN_CONTEXT(cuStreamSynchronize, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags)
{
	IN_CONTEXT(cuStreamWaitEvent, stream, event, flags);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t fn, void *userData)
{
	IN_CONTEXT(cuLaunchHostFunc, stream, fn, userData);
}

cudaError_t cudaEventCreate(cudaEvent_t *event)
{
	IN_CONTEXT(cuEventCreate, event, 0);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags)
{
	IN_CONTEXT(cuEventCreate, event, flags);
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
	IN_CONTEXT(cuEventDestroy, event);
}

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end)
{
	IN_CONTEXT(cuEventElapsedTime, ms, start, end);
}

cudaError_t cudaEventQuery(cudaEvent_t event)
{
	IN_CONTEXT(cuEventQuery, event);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
	IN_CONTEXT(cuEventRecord, event, stream);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags)
{
	IN_CONTEXT(cuEventRecordWithFlags, event, stream, flags);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event)
{
	IN_CONTEXT(cuEventSynchronize, event);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode)
{
	IN_CONTEXT(cuStreamBeginCapture, stream, (CUstreamCaptureMode)mode);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *pGraph)
{
	IN_CONTEXT(cuStreamEndCapture, stream, pGraph);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *pCaptureStatus)
{
	IN_CONTEXT(cuStreamIsCapturing, stream, (CUstreamCaptureStatus *)pCaptureStatus);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream,
                                     enum cudaStreamCaptureStatus *captureStatus_out,
                                     unsigned long long *id_out, cudaGraph_t *graph_out,
                                     const cudaGraphNode_t **dependencies_out,
                                     size_t *numDependencies_out)
{
	IN_CONTEXT(cuStreamGetCaptureInfo, stream, (CUstreamCaptureStatus *)captureStatus_out,
	           (cuuint64_t *)id_out, graph_out, dependencies_out, numDependencies_out);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode)
{
	IN_DRIVER(cuThreadExchangeStreamCaptureMode, (CUstreamCaptureMode *)mode);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph)
{
	IN_CONTEXT(cuGraphDestroy, graph);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *numNodes)
{
	IN_CONTEXT(cuGraphGetNodes, graph, nodes, numNodes);
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *pGraphExec, cudaGraph_t graph,
                                 unsigned long long flags)
{
	IN_CONTEXT(cuGraphInstantiateWithFlags, pGraphExec, graph, flags);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *pGraphExec, cudaGraph_t graph,
                                          unsigned long long flags)
{
	IN_CONTEXT(cuGraphInstantiateWithFlags, pGraphExec, graph, flags);
}

cudaError_t cudaGraphExecUpdate(cudaGraphExec_t hGraphExec, cudaGraph_t hGraph,
                                cudaGraphExecUpdateResultInfo *resultInfo)
{
	IN_CONTEXT(cuGraphExecUpdate, hGraphExec, hGraph,
	           (CUgraphExecUpdateResultInfo *)resultInfo);
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec)
{
	IN_CONTEXT(cuGraphExecDestroy, graphExec);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream)
{
	IN_CONTEXT(cuGraphLaunch, graphExec, stream);
}
