#include "cuda/memory/reclaim.h"

#include "cuda/memory/deferred.h"
#include "cuda/memory/pool_account.h"

void reclaim_refresh(void)
{
	if (!pool_accounts_any() && !deferred_any())
		return;

	CUstreamCaptureMode mode = capture_relax();

	deferred_collect();
	pool_accounts_refresh();
	capture_restore(mode);
}

void reclaim_idle(unsigned gpu)
{
	if (!pool_accounts_any() && !deferred_any())
		return;

	CUstreamCaptureMode mode = capture_relax();

	deferred_collect();
	pool_accounts_trim(gpu);
	capture_restore(mode);
}

void reclaim_after(CUstream stream, unsigned gpu)
{
	if (!pool_accounts_any() && !deferred_any())
		return;

	CUstreamCaptureMode mode = capture_relax();

	driver.cuStreamSynchronize(stream);
	capture_restore(mode);
	reclaim_idle(gpu);
}
