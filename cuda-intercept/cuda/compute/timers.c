#include "cuda/compute/timers.h"

#include "common/say.h"
#include "cuda/driver/devices.h"
#include "cuda/memory/account.h"
#include "cuda/memory/contexts.h"

#include <string.h>

#define MAX_TIMERS 512

/* Zero is an unlocked mutex in glibc. */
static struct {
	pthread_mutex_t mutex; /* held to give a timer a stream */
	unsigned used;
	uintptr_t keys[MAX_TIMERS]; /* each is written under its timer's mutex; 0 for no stream */
	struct stream_timer timers[MAX_TIMERS];
} table;

AFTER_FORK(forget_timers)
{
	if (table.used)
		memset(&table, 0, sizeof(table));
	table.mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

struct stream_timer *timers_begin(void)
{
	return table.timers;
}

struct stream_timer *timers_end(void)
{
	return table.timers + LOAD(table.used);
}

bool stream_is_blocking(CUstream stream)
{
	unsigned flags = CU_STREAM_NON_BLOCKING;

	if (stream == CU_STREAM_PER_THREAD || stream_is_legacy(stream))
		return stream == CU_STREAM_PER_THREAD;
	driver.cuStreamGetFlags(stream, &flags);
	return !(flags & CU_STREAM_NON_BLOCKING);
}

/* Each context has a legacy stream, and a stream for each thread, under the same handles. */
static uintptr_t key_of(CUstream stream)
{
	CUcontext context = NULL;

	if ((uintptr_t)stream > (uintptr_t)CU_STREAM_PER_THREAD)
		return (uintptr_t)stream;
	if (driver.cuCtxGetCurrent(&context) != CUDA_SUCCESS || !context)
		return 0;
	if (stream != CU_STREAM_PER_THREAD)
		return ~(uintptr_t)context;
	return (uintptr_t)context ^ (uintptr_t)pthread_self() * UINT64_C(0x9e3779b97f4a7c15);
}

static struct stream_timer *find(uintptr_t key)
{
	for (unsigned i = 0, used = LOAD(table.used); key && i < used; i++) {
		if (LOAD(table.keys[i]) != key)
			continue;
		pthread_mutex_lock(&table.timers[i].mutex);
		if (table.keys[i] == key)
			return &table.timers[i];
		timer_release(&table.timers[i]);
	}
	return NULL;
}

struct stream_timer *timer_find(CUstream stream)
{
	return LOAD(table.used) ? find(key_of(stream)) : NULL;
}

void timer_release(struct stream_timer *timer)
{
	pthread_mutex_unlock(&timer->mutex);
}

void timer_retire(struct stream_timer *timer)
{
	STORE(table.keys[timer - table.timers], 0);
}

/* Makes each of a timer's events, or destroys it, or forgets it. */
enum act { MAKE, DESTROY, FORGET };

static void on_event(CUevent *event, unsigned flags, enum act act)
{
	if (act == DESTROY && *event)
		driver.cuEventDestroy_v2(*event);
	*event = NULL;
	/* A batch whose events could not be made is lost, and its time is guessed. */
	if (act == MAKE && driver.cuEventCreate(event, flags) != CUDA_SUCCESS)
		SAY_ONCE("cannot make CUDA events, so this process's GPU time is guessed.");
}

static void on_events(struct stream_timer *timer, enum act act)
{
	for (struct batch *batch = timer->batches; batch < timer->batches + RING; batch++) {
		on_event(&batch->begin, 0, act);
		on_event(&batch->end, 0, act);
		on_event(&batch->mark, CU_EVENT_DISABLE_TIMING, act);
	}
	for (size_t i = 0; i < COUNT_OF(timer->samples.events); i++)
		on_event(&timer->samples.events[i], 0, act);
}

void timer_discard(struct stream_timer *timer, bool context_is_gone)
{
	timer_retire(timer);
	on_events(timer, context_is_gone ? FORGET : DESTROY);
	timer->context = NULL;
	timer->frozen = false;
}

/* Locks a timer that has no work; unless `any`, one that has no stream either. */
static struct stream_timer *take_idle(bool any)
{
	for (unsigned i = 0; i < table.used; i++) {
		struct stream_timer *timer = &table.timers[i];

		if ((!any && LOAD(table.keys[i])) || pthread_mutex_trylock(&timer->mutex) != 0)
			continue;
		if (!timer->count && !timer->frozen) {
			timer_discard(timer, false);
			return timer;
		}
		timer_release(timer);
	}
	return NULL;
}

static struct stream_timer *take_free(void)
{
	struct stream_timer *timer = take_idle(false);

	if (timer || table.used == MAX_TIMERS)
		return timer ? timer : take_idle(true);
	timer = &table.timers[table.used];
	pthread_mutex_lock(&timer->mutex);
	STORE(table.used, table.used + 1);
	return timer;
}

/* The context is current, and the table is held. */
static struct stream_timer *make(CUstream stream, CUcontext context, bool green,
                                 const struct charge *owner)
{
	struct stream_timer *timer = take_free();

	if (!timer) {
		SAY_ONCE(
		    "more than %d streams have work at once, so the GPU time of the rest is not "
		    "counted. Use fewer streams.",
		    MAX_TIMERS);
		return NULL;
	}
	timer->green = green;
	timer->blocking = stream_is_blocking(stream);
	timer->context = context;
	timer->stream = stream;
	timer->gpu = owner->gpu;
	timer->context_id = owner->context;
	timer->limit = 1;
	timer->stretch = 1;
	timer->launched = timer->estimate = timer->latest = 0;
	timer->crowded = timer->solo_span = timer->slowest = 0;
	timer->samples = (struct samples){0};
	on_events(timer, MAKE);
	return timer;
}

__attribute__((cold)) static struct stream_timer *adopt(CUstream stream, uintptr_t key)
{
	struct stream_timer *timer = NULL;
	struct charge owner;
	CUcontext context;
	bool green;

	if (context_of_stream(stream, &context, &green) != CUDA_SUCCESS ||
	    driver.cuCtxPushCurrent_v2(context) != CUDA_SUCCESS)
		return NULL;

	CUstreamCaptureMode mode = capture_relax();

	if (context_current(&owner) == CUDA_SUCCESS && account_open()) {
		pthread_mutex_lock(&table.mutex);
		timer = find(key);
		if (!timer)
			timer = make(stream, context, green, &owner);
		if (timer)
			STORE(table.keys[timer - table.timers], key);
		pthread_mutex_unlock(&table.mutex);
	}
	capture_restore(mode);
	driver.cuCtxPopCurrent_v2(&context);
	return timer;
}

struct stream_timer *timer_acquire(CUstream stream)
{
	uintptr_t key = key_of(stream);
	struct stream_timer *timer = find(key);

	return timer || !key ? timer : adopt(stream, key);
}
