/*
 * The functions of the driver that we hook or call. Each returns a CUresult.
 * A test compares them with NVIDIA's header. unhooked.txt names all the others.
 */
#ifndef GPU_SHARED_CUDA_CALLS_H
#define GPU_SHARED_CUDA_CALLS_H

/* clang-format off */

/* X(name, parameters...), in groups by the file that holds the hook. */
#define HOOKED(X) \
	/* init.c */ \
	X(cuInit, unsigned) \
	X(cuGetProcAddress, const char *, void **, int, uint64_t) \
	X(cuGetProcAddress_v2, const char *, void **, int, uint64_t, CUdriverProcAddressQueryResult *) \
	/* reports.c */ \
	X(cuDeviceTotalMem, unsigned *, CUdevice) \
	X(cuDeviceTotalMem_v2, size_t *, CUdevice) \
	X(cuMemGetInfo, unsigned *, unsigned *) \
	X(cuMemGetInfo_v2, size_t *, size_t *) \
	/* context_hooks.c */ \
	X(cuCtxCreate, CUcontext *, unsigned, CUdevice) \
	X(cuCtxCreate_v2, CUcontext *, unsigned, CUdevice) \
	X(cuCtxCreate_v3, CUcontext *, CUexecAffinityParam *, int, unsigned, CUdevice) \
	X(cuCtxCreate_v4, CUcontext *, CUctxCreateParams *, unsigned, CUdevice) \
	X(cuCtxDestroy, CUcontext) \
	X(cuCtxDestroy_v2, CUcontext) \
	X(cuCtxDetach, CUcontext) \
	X(cuDevicePrimaryCtxRetain, CUcontext *, CUdevice) \
	X(cuDevicePrimaryCtxRelease, CUdevice) \
	X(cuDevicePrimaryCtxRelease_v2, CUdevice) \
	X(cuDevicePrimaryCtxReset, CUdevice) \
	X(cuDevicePrimaryCtxReset_v2, CUdevice) \
	X(cuGreenCtxCreate, CUgreenCtx *, CUdevResourceDesc, CUdevice, unsigned) \
	X(cuGreenCtxDestroy, CUgreenCtx) \
	/* buffers.c */ \
	X(cuMemAlloc, CUdeviceptr_v1 *, unsigned) \
	X(cuMemAlloc_v2, CUdeviceptr *, size_t) \
	X(cuMemAllocManaged, CUdeviceptr *, size_t, unsigned) \
	X(cuMemAllocPitch, CUdeviceptr_v1 *, unsigned *, unsigned, unsigned, unsigned) \
	X(cuMemAllocPitch_v2, CUdeviceptr *, size_t *, size_t, size_t, unsigned) \
	/* free.c */ \
	X(cuMemFree, CUdeviceptr_v1) \
	X(cuMemFree_v2, CUdeviceptr) \
	X(cuMemFreeAsync, CUdeviceptr, CUstream) \
	X(cuMemFreeAsync_ptsz, CUdeviceptr, CUstream) \
	/* arrays.c */ \
	X(cuArrayCreate, CUarray *, const CUDA_ARRAY_DESCRIPTOR_v1 *) \
	X(cuArrayCreate_v2, CUarray *, const CUDA_ARRAY_DESCRIPTOR *) \
	X(cuArray3DCreate, CUarray *, const CUDA_ARRAY3D_DESCRIPTOR_v1 *) \
	X(cuArray3DCreate_v2, CUarray *, const CUDA_ARRAY3D_DESCRIPTOR *) \
	X(cuArrayDestroy, CUarray) \
	X(cuMipmappedArrayCreate, CUmipmappedArray *, const CUDA_ARRAY3D_DESCRIPTOR *, unsigned) \
	X(cuMipmappedArrayDestroy, CUmipmappedArray) \
	/* handles.c */ \
	X(cuMemCreate, CUmemGenericAllocationHandle *, size_t, const CUmemAllocationProp *, unsigned long long) \
	X(cuMemRelease, CUmemGenericAllocationHandle) \
	X(cuMemRetainAllocationHandle, CUmemGenericAllocationHandle *, void *) \
	X(cuMemImportFromShareableHandle, CUmemGenericAllocationHandle *, void *, CUmemAllocationHandleType) \
	X(cuMemMap, CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long) \
	X(cuMemUnmap, CUdeviceptr, size_t) \
	/* pools.c */ \
	X(cuDeviceGetDefaultMemPool, CUmemoryPool *, CUdevice) \
	X(cuDeviceGetMemPool, CUmemoryPool *, CUdevice) \
	X(cuMemGetDefaultMemPool, CUmemoryPool *, CUmemLocation *, CUmemAllocationType) \
	X(cuMemGetMemPool, CUmemoryPool *, CUmemLocation *, CUmemAllocationType) \
	X(cuMemPoolCreate, CUmemoryPool *, const CUmemPoolProps *) \
	X(cuMemPoolDestroy, CUmemoryPool) \
	X(cuMemPoolTrimTo, CUmemoryPool, size_t) \
	X(cuMemAllocAsync, CUdeviceptr *, size_t, CUstream) \
	X(cuMemAllocAsync_ptsz, CUdeviceptr *, size_t, CUstream) \
	X(cuMemAllocFromPoolAsync, CUdeviceptr *, size_t, CUmemoryPool, CUstream) \
	X(cuMemAllocFromPoolAsync_ptsz, CUdeviceptr *, size_t, CUmemoryPool, CUstream) \
	/* sync_hooks.c */ \
	X(cuCtxSynchronize, void) \
	X(cuCtxSynchronize_v2, CUcontext) \
	X(cuEventSynchronize, CUevent) \
	X(cuMemcpy, CUdeviceptr, CUdeviceptr, size_t) \
	X(cuMemcpy_ptds, CUdeviceptr, CUdeviceptr, size_t) \
	X(cuMemcpyDtoH, void *, CUdeviceptr_v1, unsigned) \
	X(cuMemcpyDtoH_v2, void *, CUdeviceptr, size_t) \
	X(cuMemcpyDtoH_v2_ptds, void *, CUdeviceptr, size_t) \
	X(cuStreamSynchronize, CUstream) \
	X(cuStreamSynchronize_ptsz, CUstream) \
	/* stack.c */ \
	X(cuCtxSetLimit, CUlimit, size_t) \
	X(cuLibraryUnload, CUlibrary) \
	X(cuModuleUnload, CUmodule) \
	/* streams.c */ \
	X(cuStreamCreate, CUstream *, unsigned) \
	X(cuStreamCreateWithPriority, CUstream *, unsigned, int) \
	X(cuStreamDestroy, CUstream) \
	X(cuStreamDestroy_v2, CUstream) \
	/* capture_hooks.c */ \
	X(cuStreamBeginCapture, CUstream) \
	X(cuStreamBeginCapture_ptsz, CUstream) \
	X(cuStreamBeginCapture_v2, CUstream, CUstreamCaptureMode) \
	X(cuStreamBeginCapture_v2_ptsz, CUstream, CUstreamCaptureMode) \
	X(cuStreamBeginCaptureToCig, CUstream, CUstreamCigCaptureParams *) \
	X(cuStreamBeginCaptureToCig_ptsz, CUstream, CUstreamCigCaptureParams *) \
	X(cuStreamBeginCaptureToGraph, CUstream, CUgraph, const CUgraphNode *, const CUgraphEdgeData *, size_t, CUstreamCaptureMode) \
	X(cuStreamBeginCaptureToGraph_ptsz, CUstream, CUgraph, const CUgraphNode *, const CUgraphEdgeData *, size_t, CUstreamCaptureMode) \
	X(cuStreamEndCapture, CUstream, CUgraph *) \
	X(cuStreamEndCapture_ptsz, CUstream, CUgraph *) \
	X(cuStreamEndCaptureToCig, CUstream) \
	X(cuStreamEndCaptureToCig_ptsz, CUstream) \
	/* graphs.c */ \
	X(cuDeviceGraphMemTrim, CUdevice) \
	X(cuGraphExecDestroy, CUgraphExec) \
	X(cuGraphExecChildGraphNodeSetParams, CUgraphExec, CUgraphNode, CUgraph) \
	X(cuGraphExecKernelNodeSetParams, CUgraphExec, CUgraphNode, const CUDA_KERNEL_NODE_PARAMS_v1 *) \
	X(cuGraphExecKernelNodeSetParams_v2, CUgraphExec, CUgraphNode, const CUDA_KERNEL_NODE_PARAMS *) \
	X(cuGraphExecNodeSetParams, CUgraphExec, CUgraphNode, CUgraphNodeParams *) \
	X(cuGraphExecUpdate, CUgraphExec, CUgraph, CUgraphNode *, CUgraphExecUpdateResult *) \
	X(cuGraphExecUpdate_v2, CUgraphExec, CUgraph, CUgraphExecUpdateResultInfo *) \
	X(cuGraphInstantiate, CUgraphExec *, CUgraph, CUgraphNode *, char *, size_t) \
	X(cuGraphInstantiate_v2, CUgraphExec *, CUgraph, CUgraphNode *, char *, size_t) \
	X(cuGraphInstantiateWithFlags, CUgraphExec *, CUgraph, unsigned long long) \
	X(cuGraphInstantiateWithParams, CUgraphExec *, CUgraph, CUDA_GRAPH_INSTANTIATE_PARAMS *) \
	X(cuGraphInstantiateWithParams_ptsz, CUgraphExec *, CUgraph, CUDA_GRAPH_INSTANTIATE_PARAMS *) \
	X(cuGraphUpload, CUgraphExec, CUstream) \
	X(cuGraphUpload_ptsz, CUgraphExec, CUstream)

/* From CUDA 13.3, which is newer than the test's header. The last two are a callback and its data. */
#define HOOKED_NEWER(X) \
	X(cuStreamBeginRecaptureToGraph, CUstream, CUstreamCaptureMode, CUgraph, void *, void *) \
	X(cuStreamBeginRecaptureToGraph_ptsz, CUstream, CUstreamCaptureMode, CUgraph, void *, void *)

#define GRID_PARAMETERS CUfunction f, unsigned gx, unsigned gy, unsigned gz, \
	unsigned bx, unsigned by, unsigned bz, unsigned shared, CUstream stream, void **params
#define GRID_ARGUMENTS f, gx, gy, gz, bx, by, bz, shared, stream, params

/* X(name, (arguments), parameters...). launch.c makes a hook of each. */
#define LAUNCHES(X) \
	X(cuLaunchCooperativeKernelMultiDevice, (list, count, flags), CUDA_LAUNCH_PARAMS *list, unsigned count, unsigned flags) \
	KERNEL_LAUNCHES(X) GRAPH_LAUNCHES(X)

#define GRAPH_LAUNCHES(X) \
	X(cuGraphLaunch, (exec, stream), CUgraphExec exec, CUstream stream) \
	X(cuGraphLaunch_ptsz, (exec, stream), CUgraphExec exec, CUstream stream)

#define KERNEL_LAUNCHES(X) \
	X(cuLaunchKernel, (GRID_ARGUMENTS, extra), GRID_PARAMETERS, void **extra) \
	X(cuLaunchKernel_ptsz, (GRID_ARGUMENTS, extra), GRID_PARAMETERS, void **extra) \
	X(cuLaunchKernelEx, (config, f, params, extra), const CUlaunchConfig *config, CUfunction f, void **params, void **extra) \
	X(cuLaunchKernelEx_ptsz, (config, f, params, extra), const CUlaunchConfig *config, CUfunction f, void **params, void **extra) \
	X(cuLaunchCooperativeKernel, (GRID_ARGUMENTS), GRID_PARAMETERS) \
	X(cuLaunchCooperativeKernel_ptsz, (GRID_ARGUMENTS), GRID_PARAMETERS) \
	X(cuLaunch, (f), CUfunction f) \
	X(cuLaunchGrid, (f, width, height), CUfunction f, int width, int height) \
	X(cuLaunchGridAsync, (f, width, height, stream), CUfunction f, int width, int height, CUstream stream)

/* X(name, parameters...) */
#define CALLED(X) \
	X(cuCheckpointProcessCheckpoint, int, CUcheckpointCheckpointArgs *) \
	X(cuCheckpointProcessLock, int, CUcheckpointLockArgs *) \
	X(cuCheckpointProcessRestore, int, CUcheckpointRestoreArgs *) \
	X(cuCheckpointProcessUnlock, int, CUcheckpointUnlockArgs *) \
	X(cuCtxGetCurrent, CUcontext *) \
	X(cuCtxGetDevice, CUdevice *) \
	X(cuCtxGetLimit, size_t *, CUlimit) \
	X(cuCtxPopCurrent_v2, CUcontext *) \
	X(cuCtxPushCurrent_v2, CUcontext) \
	X(cuCtxSetCurrent, CUcontext) \
	X(cuDeviceGetAttribute, int *, CUdevice_attribute, CUdevice) \
	X(cuDeviceGetGraphMemAttribute, CUdevice, CUgraphMem_attribute, void *) \
	X(cuDeviceGet, CUdevice *, int) \
	X(cuDeviceGetUuid, CUuuid *, CUdevice) \
	X(cuDeviceGetUuid_v2, CUuuid *, CUdevice) \
	X(cuDevicePrimaryCtxGetState, CUdevice, unsigned *, int *) \
	X(cuEventCreate, CUevent *, unsigned) \
	X(cuEventDestroy_v2, CUevent) \
	X(cuEventElapsedTime, float *, CUevent, CUevent) \
	X(cuEventQuery, CUevent) \
	X(cuEventRecord, CUevent, CUstream) \
	X(cuFuncGetAttribute, int *, CUfunction_attribute, CUfunction) \
	X(cuGraphChildGraphNodeGetGraph, CUgraphNode, CUgraph *) \
	X(cuGraphGetNodes, CUgraph, CUgraphNode *, size_t *) \
	X(cuGraphKernelNodeGetParams_v2, CUgraphNode, CUDA_KERNEL_NODE_PARAMS *) \
	X(cuGraphKernelNodeGetParams, CUgraphNode, CUDA_KERNEL_NODE_PARAMS_v1 *) \
	X(cuGraphMemAllocNodeGetParams, CUgraphNode, CUDA_MEM_ALLOC_NODE_PARAMS *) \
	X(cuGraphMemFreeNodeGetParams, CUgraphNode, CUdeviceptr *) \
	X(cuGraphNodeGetType, CUgraphNode, CUgraphNodeType *) \
	X(cuKernelGetAttribute, int *, CUfunction_attribute, CUkernel, CUdevice) \
	X(cuMemPoolGetAttribute, CUmemoryPool, CUmemPool_attribute, void *) \
	X(cuStreamGetCtx, CUstream, CUcontext *) \
	X(cuStreamGetCtx_v2, CUstream, CUcontext *, CUgreenCtx *) \
	X(cuStreamGetFlags, CUstream, unsigned *) \
	X(cuStreamIsCapturing, CUstream, CUstreamCaptureStatus *) \
	X(cuThreadExchangeStreamCaptureMode, CUstreamCaptureMode *)

/* clang-format on */

#endif
