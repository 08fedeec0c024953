#include "cuda/parking/away.h"

#include "common/share.h"
#include "common/table.h"
#include "cuda/driver/devices.h"
#include "cuda/memory/free.h"
#include "cuda/memory/python.h"
#include "cuda/memory/trimmer.h"
#include "cuda/parking/inflight.h"

#include <fnmatch.h>
#include <stdlib.h>

/* Calls that are this close together belong to one step of the program. */
#define MOMENT (100 * MILLISECOND)

/* Patterns of names. Each list ends in NULL. */
static const char *const frees[] = {"cuMemFree_v2", "cuMemFreeAsync*", NULL};
static const char *const destroys[] = {"cuEventDestroy*", "cuGraphDestroy", "cuGraphExecDestroy",
                                       "cuStreamDestroy*", NULL};
/* Allocators put their frees in order with these. */
static const char *const orderings[] = {"cuEventRecord*", "cuStreamWaitEvent*", NULL};
/* A parked process has no work to wait for. */
static const char *const needless_at_exit[] = {"cu*Destroy*",
                                               "cu*Synchronize*",
                                               "cu*Unload",
                                               "cuCtxDetach",
                                               "cuDevicePrimaryCtxRe[ls]e*",
                                               "cuEventQuery",
                                               "cuMemAddressFree",
                                               "cuMemFree*",
                                               "cuMemHostUnregister",
                                               "cuMemRelease",
                                               "cuMemUnmap",
                                               "cuMemPoolTrimTo",
                                               "cuProfilerStop",
                                               "cuStreamQuery*",
                                               "cuThreadExchangeStreamCaptureMode",
                                               NULL};

struct postponed {
	struct postponed *next;
	struct call call;
	CUcontext context;
};

static struct {
	bool exiting;
	pthread_mutex_t mutex; /* guards the rest */
	bool answering;
	CUcontext primaries[PAGE_MAX_GPUS];
	struct postponed *first, **end;
	struct table addresses; /* those whose frees are postponed */
	int64_t asked, freed;   /* when; asked is 0 if a free has followed */
} away;

/* The thread's current context, with those that it has pushed in calls that were answered here. */
static PER_THREAD struct {
	CUcontext stack[4];
	unsigned top;
	bool changed;
} contexts;

ZERO_AFTER_FORK(away)

void away_note_context(CUcontext current)
{
	contexts.stack[0] = current;
}

static void begin_exit(void)
{
	STORE(away.exiting, true);
}

static bool is_exiting(void)
{
	return LOAD(away.exiting) || python_is_ending();
}

static CUcontext primary_of(unsigned gpu)
{
	CUcontext primary = NULL;

	if (device_of(gpu) >= 0 && primary_is_active(gpu) &&
	    driver.cuDevicePrimaryCtxRetain(&primary, device_of(gpu)) == CUDA_SUCCESS)
		driver.cuDevicePrimaryCtxRelease_v2(device_of(gpu));
	return primary;
}

void away_begin(void)
{
	/* Handlers run from the last to the first, so this is added anew. Without it, exit wakes.
	 */
	(void)atexit(begin_exit);
	pthread_mutex_lock(&away.mutex);
	for (unsigned gpu = 0; gpu < share.gpu_count; gpu++)
		away.primaries[gpu] = primary_of(gpu);
	away.answering = true;
	away.end = &away.first;
	pthread_mutex_unlock(&away.mutex);
}

void away_end(void)
{
	pthread_mutex_lock(&away.mutex);
	struct postponed *next = away.first;

	for (const struct postponed *each = next; each; each = each->next)
		table_take(&away.addresses, each->call.a);
	away.first = NULL;
	away.answering = false;
	away.asked = 0;
	pthread_mutex_unlock(&away.mutex);

	for (struct postponed *each; (each = next); free(each)) {
		const struct call *call = &each->call;

		driver.cuCtxSetCurrent(each->context);
		((CUresult(*)(long, long, long))call->target)(call->a, call->b, call->c);
		if (!(next = each->next))
			driver.cuCtxSetCurrent(NULL);
	}
}

static bool is(const char *name, const char *pattern)
{
	return fnmatch(pattern, name, 0) == 0;
}

static bool is_among(const char *name, const char *const *patterns)
{
	while (*patterns && !is(name, *patterns))
		patterns++;
	return *patterns != NULL;
}

static bool postpone(const struct call *call)
{
	struct postponed *entry = malloc(sizeof(*entry));

	if (!entry)
		return false;
	*entry = (struct postponed){NULL, *call, contexts.stack[contexts.top]};
	*away.end = entry;
	away.end = &entry->next;
	if (is_among(call->name, frees))
		table_keep(&away.addresses, call->a, entry);
	return true;
}

static bool tell_device(CUdevice *out, CUcontext context)
{
	for (unsigned gpu = 0; context && gpu < share.gpu_count; gpu++) {
		if (away.primaries[gpu] == context) {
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
		*active |= away.primaries[gpu] && device_of(gpu) == device;
	return true;
}

static bool choose(CUcontext context, unsigned top)
{
	contexts.stack[contexts.top = top] = context;
	contexts.changed = true;
	return true;
}

/* Destructors choose a device before they free. */
static bool answer_question(const char *name, long a, long b, long c)
{
	CUcontext current = contexts.stack[contexts.top];

	if (is(name, "cuCtxSetCurrent") && a)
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
	else if (is(name, "cuStreamIsCapturing*") && b)
		*(CUstreamCaptureStatus *)b = CU_STREAM_CAPTURE_STATUS_NONE;
	else
		return false;
	return true;
}

/* A bad free must get the driver's error. */
static bool is_good_free(const struct call *call)
{
	return is_among(call->name, frees) && !table_get(&away.addresses, call->a).pointer &&
	       free_would_succeed(call->a);
}

static bool answer(const struct call *call)
{
	/* What is freed or recorded during a capture becomes a part of the graph. */
	if (!away.answering || (trimmer_sees_capture() && !is_exiting()))
		return false;
	if (is_good_free(call) || is_among(call->name, destroys)) {
		away.freed = now();
		away.asked = 0;
		return postpone(call);
	}
	if (is_exiting() && is_among(call->name, needless_at_exit))
		return true;
	if (is_exiting() && is(call->name, "cuEventCreate") && call->a) {
		*(CUevent *)call->a = NULL;
		return true;
	}
	if (!away.asked && now() - away.freed > MOMENT)
		away.asked = now();
	if (is_among(call->name, orderings))
		return postpone(call);
	return answer_question(call->name, call->a, call->b, call->c);
}

bool away_answer(const struct call *call)
{
	pthread_mutex_lock(&away.mutex);
	bool answered = answer(call);
	pthread_mutex_unlock(&away.mutex);

	/* With no record, the thread's next call passes away_catch_up, whoever wakes the tenant. */
	if (contexts.changed)
		inflight_forget();
	return answered;
}

bool away_wants_to_wake(void)
{
	pthread_mutex_lock(&away.mutex);
	bool overdue = away.asked && now() - away.asked > MOMENT;
	pthread_mutex_unlock(&away.mutex);

	return overdue && !is_exiting();
}

void away_catch_up(void)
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
