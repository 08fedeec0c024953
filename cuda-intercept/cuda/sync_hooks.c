/* A synchronisation ends the open batches of launches, and may give memory back. */
#include "cuda/compute/streams.h"
#include "cuda/memory/reclaim.h"

/* Pools shrink when the program synchronises, and the share's other processes must learn of it. */
/* NOLINTBEGIN(bugprone-macro-parentheses): arguments brings its own. */
#define SYNCHRONISE(name, arguments, ...)                                                          \
	CUresult name(__VA_ARGS__)                                                                 \
	{                                                                                          \
		throttle_before_wait();                                                            \
		CUresult result = driver.name arguments;                                           \
		reclaim_refresh();                                                                 \
		return result;                                                                     \
	}
/* NOLINTEND(bugprone-macro-parentheses) */

SYNCHRONISE(cuCtxSynchronize, (), void)
SYNCHRONISE(cuCtxSynchronize_v2, (context), CUcontext context)
SYNCHRONISE(cuEventSynchronize, (event), CUevent event)
SYNCHRONISE(cuStreamSynchronize, (stream), CUstream stream)
SYNCHRONISE(cuStreamSynchronize_ptsz, (stream), CUstream stream)

/* The copies by which programs usually fetch their results. They wait for the work before them. */
SYNCHRONISE(cuMemcpy, (to, from, bytes), CUdeviceptr to, CUdeviceptr from, size_t bytes)
SYNCHRONISE(cuMemcpy_ptds, (to, from, bytes), CUdeviceptr to, CUdeviceptr from, size_t bytes)
SYNCHRONISE(cuMemcpyDtoH, (to, from, bytes), void *to, CUdeviceptr_v1 from, unsigned bytes)
SYNCHRONISE(cuMemcpyDtoH_v2, (to, from, bytes), void *to, CUdeviceptr from, size_t bytes)
SYNCHRONISE(cuMemcpyDtoH_v2_ptds, (to, from, bytes), void *to, CUdeviceptr from, size_t bytes)
