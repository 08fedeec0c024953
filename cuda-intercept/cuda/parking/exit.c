#include "cuda/parking/exit.h"

#include "common/share.h"
#include "cuda/driver/devices.h"
#include "cuda/memory/python.h"
#include "cuda/parking/inflight.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

/* Calls that only let go of something, or wait for work, of which a parked process has none. */
static const char *const needless[] = {
    "cu*Destroy*",
    "cu*Synchronize*",
    "cu*Unload",
    "cuCtxDetach",
    "cuDevicePrimaryCtxRe[ls]e*",
    "cuEventQuery",
    "cuEventRecord*",
    "cuMemAddressFree",
    "cuMemFree*",
    "cuMemHostUnregister",
    "cuMemPoolTrimTo",
    "cuMemRelease",
    "cuMemUnmap",
    "cuProfilerStop",
    "cuStreamQuery*",
    "cuStreamWaitEvent*",
    "cuThreadExchangeStreamCaptureMode",
};

static bool exiting;
static CUcontext primaries[PAGE_MAX_GPUS]; /* written while no call is under way */

/* The thread's current context, with those that it has pushed in calls that were answered here. */
static __thread struct {
	CUcontext stack[8];
	unsigned top;
	bool changed;
} contexts;

AFTER_FORK(forget_exit)
{
	exiting = false;
	memset(primaries, 0, sizeof(primaries));
}

void exit_note_context(void)
{
	driver.cuCtxGetCurrent(&contexts.stack[0]);
}

static void begin_exit(void)
{
	STORE(exiting, true);
}

void exit_prepare(void)
{
	/* Handlers run from the last to the first, so this is added anew. Without it, exit wakes.
	 */
	(void)atexit(begin_exit);
	for (unsigned gpu = 0; gpu < share.gpu_count; gpu++) {
		primaries[gpu] = NULL;
		if (device_of(gpu) >= 0 && primary_is_active(gpu) &&
		    driver.cuDevicePrimaryCtxRetain(&primaries[gpu], device_of(gpu)) ==
		        CUDA_SUCCESS)
			driver.cuDevicePrimaryCtxRelease_v2(device_of(gpu));
	}
}

static bool is(const char *name, const char *pattern)
{
	return fnmatch(pattern, name, 0) == 0;
}

static bool tell_device(CUdevice *out, CUcontext context)
{
	for (unsigned gpu = 0; context && gpu < share.gpu_count; gpu++) {
		if (primaries[gpu] == context) {
			*out = device_of(gpu);
			return true;
		}
	}
	return false;
}

static bool tell_primary(CUdevice device, unsigned *flags, int *active)
{
	*flags = 0;
	*active = 0;
	for (unsigned gpu = 0; gpu < share.gpu_count; gpu++)
		*active |= primaries[gpu] && device_of(gpu) == device;
	return true;
}

static bool choose(CUcontext context, unsigned top)
{
	contexts.stack[contexts.top = top] = context;
	contexts.changed = true;
	/* With no record, the thread's next call passes exit_catch_up, whoever wakes the tenant. */
	inflight_forget();
	return true;
}

/* Destructors choose a device, and record events, before they free. */
static bool answer_question(const char *name, long a, long b, long c)
{
	CUcontext current = contexts.stack[contexts.top];

	if (is(name, "cuCtxSetCurrent"))
		return choose((CUcontext)a, contexts.top);
	if (is(name, "cuCtxPushCurrent*") && contexts.top + 1 < COUNT_OF(contexts.stack))
		return choose((CUcontext)a, contexts.top + 1);
	if (is(name, "cuCtxPopCurrent*") && contexts.top) {
		if (a)
			*(CUcontext *)a = current;
		contexts.top--;
		return true;
	}
	if (is(name, "cuCtxGetDevice") && a)
		return tell_device((CUdevice *)a, current);
	if (is(name, "cuCtxGetDevice_v2") && a)
		return tell_device((CUdevice *)a, (CUcontext)b ?: current);
	if (is(name, "cuDevicePrimaryCtxGetState") && b && c)
		return tell_primary((CUdevice)a, (unsigned *)b, (int *)c);
	if (is(name, "cuCtxGetCurrent") && a)
		*(CUcontext *)a = current;
	else if (is(name, "cuEventCreate") && a)
		*(CUevent *)a = NULL;
	else if (is(name, "cuStreamIsCapturing*") && b)
		*(CUstreamCaptureStatus *)b = CU_STREAM_CAPTURE_STATUS_NONE;
	else
		return false;
	return true;
}

bool exit_answer(const char *name, long a, long b, long c)
{
	if (!LOAD(exiting) && !python_is_ending())
		return false;
	for (size_t i = 0; i < COUNT_OF(needless); i++)
		if (is(name, needless[i]))
			return true;
	return answer_question(name, a, b, c);
}

void exit_catch_up(void)
{
	if (!contexts.changed)
		return;
	driver.cuCtxSetCurrent(contexts.stack[0]);
	for (unsigned i = 1; i <= contexts.top; i++)
		driver.cuCtxPushCurrent_v2(contexts.stack[i]);
	contexts.stack[0] = contexts.stack[contexts.top];
	contexts.top = 0;
	contexts.changed = false;
}
