#include "cuda/pace_tracks.h"

#include "common/say.h"
#include "cuda/account.h"
#include "cuda/contexts.h"
#include "cuda/devices.h"

#include <string.h>

#define MAX_TRACKS 512

/* Zero is an unlocked mutex in glibc. */
static struct {
	pthread_mutex_t mutex; /* held to give a track a stream */
	unsigned used;
	uintptr_t keys[MAX_TRACKS]; /* each is written under its track's mutex; 0 for no stream */
	struct track tracks[MAX_TRACKS];
} table;

AFTER_FORK(forget_tracks)
{
	if (table.used)
		memset(&table, 0, sizeof(table));
	table.mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

struct track *tracks_begin(void)
{
	return table.tracks;
}

struct track *tracks_end(void)
{
	return table.tracks + LOAD(table.used);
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

static struct track *find(uintptr_t key)
{
	for (unsigned i = 0, used = LOAD(table.used); key && i < used; i++) {
		if (LOAD(table.keys[i]) != key)
			continue;
		pthread_mutex_lock(&table.tracks[i].mutex);
		if (table.keys[i] == key)
			return &table.tracks[i];
		track_release(&table.tracks[i]);
	}
	return NULL;
}

struct track *track_find(CUstream stream)
{
	return LOAD(table.used) ? find(key_of(stream)) : NULL;
}

void track_release(struct track *track)
{
	pthread_mutex_unlock(&track->mutex);
}

void track_retire(struct track *track)
{
	STORE(table.keys[track - table.tracks], 0);
}

void track_discard(struct track *track, bool context_is_gone)
{
	track_retire(track);
	for (struct batch *batch = track->batches; batch < track->batches + RING; batch++) {
		if (batch->begin && !context_is_gone)
			driver.cuEventDestroy_v2(batch->begin);
		if (batch->end && !context_is_gone)
			driver.cuEventDestroy_v2(batch->end);
		if (batch->mark && !context_is_gone)
			driver.cuEventDestroy_v2(batch->mark);
		batch->begin = batch->end = batch->mark = NULL;
	}
	track->context = NULL;
	track->frozen = false;
}

/* Locks a track that has no work; unless `any`, one that has no stream either. */
static struct track *take_idle(bool any)
{
	for (unsigned i = 0; i < table.used; i++) {
		struct track *track = &table.tracks[i];

		if ((!any && LOAD(table.keys[i])) || pthread_mutex_trylock(&track->mutex) != 0)
			continue;
		if (!track->count && !track->frozen) {
			track_discard(track, false);
			return track;
		}
		track_release(track);
	}
	return NULL;
}

static struct track *take_free(void)
{
	struct track *track = take_idle(false);

	if (track || table.used == MAX_TRACKS)
		return track ? track : take_idle(true);
	track = &table.tracks[table.used];
	pthread_mutex_lock(&track->mutex);
	STORE(table.used, table.used + 1);
	return track;
}

/* The context is current, and the table is held. */
static struct track *make(CUstream stream, CUcontext context, bool green,
                          const struct charge *owner)
{
	struct track *track = take_free();

	if (!track) {
		SAY_ONCE(
		    "more than %d streams have work at once, so the GPU time of the rest is not "
		    "counted. Use fewer streams.",
		    MAX_TRACKS);
		return NULL;
	}
	track->green = green;
	track->blocking = stream_is_blocking(stream);
	track->context = context;
	track->stream = stream;
	track->gpu = owner->gpu;
	track->context_id = owner->context;
	track->limit = 1;
	track->stretch = 1;
	track->launched = track->estimate = track->latest = 0;
	/* A batch whose events could not be made is lost, and its time is guessed. */
	for (struct batch *batch = track->batches; batch < track->batches + RING; batch++)
		if (driver.cuEventCreate(&batch->begin, 0) != CUDA_SUCCESS ||
		    driver.cuEventCreate(&batch->end, 0) != CUDA_SUCCESS ||
		    driver.cuEventCreate(&batch->mark, CU_EVENT_DISABLE_TIMING) != CUDA_SUCCESS)
			SAY_ONCE("cannot make CUDA events, so this process's GPU time is guessed.");
	return track;
}

__attribute__((cold)) static struct track *adopt(CUstream stream, uintptr_t key)
{
	struct track *track = NULL;
	struct charge owner;
	CUcontext context;
	bool green;

	if (context_of_stream(stream, &context, &green) != CUDA_SUCCESS ||
	    driver.cuCtxPushCurrent_v2(context) != CUDA_SUCCESS)
		return NULL;

	CUstreamCaptureMode mode = capture_relax();

	if (context_current(&owner) == CUDA_SUCCESS && account_open()) {
		pthread_mutex_lock(&table.mutex);
		track = find(key);
		if (!track)
			track = make(stream, context, green, &owner);
		if (track)
			STORE(table.keys[track - table.tracks], key);
		pthread_mutex_unlock(&table.mutex);
	}
	capture_restore(mode);
	driver.cuCtxPopCurrent_v2(&context);
	return track;
}

struct track *track_acquire(CUstream stream)
{
	uintptr_t key = key_of(stream);
	struct track *track = find(key);

	return track || !key ? track : adopt(stream, key);
}
