#include "cuda/reclaim.h"

#include "cuda/deferred.h"
#include "cuda/pace_streams.h"
#include "cuda/reservoir.h"

void reclaim_refresh(void)
{
	if (!reservoirs_any() && !deferred_any())
		return;

	CUstreamCaptureMode mode = capture_relax();

	deferred_collect();
	reservoirs_look();
	capture_restore(mode);
}

void reclaim_idle(unsigned gpu)
{
	if (!reservoirs_any() && !deferred_any())
		return;

	CUstreamCaptureMode mode = capture_relax();

	deferred_collect();
	reservoirs_trim(gpu);
	capture_restore(mode);
}

void reclaim_after(CUstream stream, unsigned gpu)
{
	if (!reservoirs_any() && !deferred_any())
		return;

	CUstreamCaptureMode mode = capture_relax();

	driver.cuStreamSynchronize(stream);
	capture_restore(mode);
	reclaim_idle(gpu);
}

/* Pools shrink when the program synchronises, and the share's other processes must learn of it. */
static CUresult synchronised(CUresult result)
{
	reclaim_refresh();
	return result;
}

CUresult cuCtxSynchronize(void)
{
	pace_before_wait();
	return synchronised(driver.cuCtxSynchronize());
}

CUresult cuCtxSynchronize_v2(CUcontext context)
{
	pace_before_wait();
	return synchronised(driver.cuCtxSynchronize_v2(context));
}

CUresult cuEventSynchronize(CUevent event)
{
	pace_before_wait();
	return synchronised(driver.cuEventSynchronize(event));
}

CUresult cuStreamSynchronize(CUstream stream)
{
	pace_before_wait();
	return synchronised(driver.cuStreamSynchronize(stream));
}

CUresult cuStreamSynchronize_ptsz(CUstream stream)
{
	pace_before_wait();
	return synchronised(driver.cuStreamSynchronize_ptsz(stream));
}
