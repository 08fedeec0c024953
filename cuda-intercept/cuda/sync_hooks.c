/* A synchronisation ends the open batches of launches, and may give memory back. */
#include "cuda/compute/streams.h"
#include "cuda/memory/reclaim.h"

/* Pools shrink when the program synchronises, and the share's other processes must learn of it. */
static CUresult synchronised(CUresult result)
{
	reclaim_refresh();
	return result;
}

CUresult cuCtxSynchronize(void)
{
	throttle_before_wait();
	return synchronised(driver.cuCtxSynchronize());
}

CUresult cuCtxSynchronize_v2(CUcontext context)
{
	throttle_before_wait();
	return synchronised(driver.cuCtxSynchronize_v2(context));
}

CUresult cuEventSynchronize(CUevent event)
{
	throttle_before_wait();
	return synchronised(driver.cuEventSynchronize(event));
}

CUresult cuStreamSynchronize(CUstream stream)
{
	throttle_before_wait();
	return synchronised(driver.cuStreamSynchronize(stream));
}

CUresult cuStreamSynchronize_ptsz(CUstream stream)
{
	throttle_before_wait();
	return synchronised(driver.cuStreamSynchronize_ptsz(stream));
}
