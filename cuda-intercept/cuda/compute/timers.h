/* A stream's timer: the batches that are queued on it, and the events that time them. */
#ifndef GPU_SHARED_TIMERS_H
#define GPU_SHARED_TIMERS_H

#include "cuda/compute/samples.h"

/* The most batches that a stream may have queued. */
#define DEPTH 15
/* One more, since a batch may begin at the end of the one before it. */
#define RING (DEPTH + 1)

/* Launches that are timed together. */
struct batch {
	CUevent begin, end;
	CUevent mark; /* untimed, and so cheap enough to follow every launch */
	unsigned launches;
	int64_t opened;
	int64_t unfinished; /* when it was last seen not to have finished */
	int64_t late; /* if `end` was recorded after the work was due: how long after `opened` */
	bool chained; /* it was queued behind the batch before, and `begin` is unused */
	bool marked;  /* `mark` follows its latest launch, and `end` is unused */
	bool heavy; /* it waited, or had to wait, behind more work than fits in a turn on the GPU */
	bool solo;  /* it has one launch, after a pause, and so no gaps */
	bool lost;  /* an event could not be recorded */
};

struct stream_timer {
	pthread_mutex_t mutex; /* the rest is written under it */
	CUcontext context;     /* NULL while the timer is unused */
	CUstream stream;
	unsigned gpu, context_id;
	bool green;    /* the stream is a green context's, and `context` is the primary one */
	bool blocking; /* the stream waits for the legacy stream, and that for it */
	bool frozen;   /* its context may be ending, so only its own launches touch it */

	struct batch batches[RING];
	unsigned first, count;
	bool open;                   /* the last batch has no end yet */
	bool closing;                /* and is to end after this launch */
	unsigned limit;              /* launches in a batch */
	int64_t started;             /* when the first batch began to run, roughly */
	int64_t launched;            /* the time of the last launch */
	int64_t estimate;            /* what a launch takes, or 0 if unknown */
	int64_t latest;              /* what it took in the last batch */
	int64_t slowest, slowest_at; /* what it took in a slow batch, lately, and when */
	int64_t solo_span;           /* what the last solo batch took */
	int64_t stretch, stretched;  /* a factor on the queue's length, and when it last changed */
	int64_t crowded; /* when a launch last waited for room, unless it has run dry since */
	unsigned passes, escapes;
	struct samples samples;
};

static inline bool stream_is_legacy(CUstream stream)
{
	return !stream || stream == CU_STREAM_LEGACY;
}

bool stream_is_blocking(CUstream stream);

/* Each locks and returns the stream's timer, or NULL. Only the first makes one. */
struct stream_timer *timer_acquire(CUstream stream);
struct stream_timer *timer_find(CUstream stream);

void timer_release(struct stream_timer *timer);

/* Parts a timer from its stream, whose handle may be reused. Its batches still count. */
void timer_retire(struct stream_timer *timer);

/* Makes a timer that has no batches unused. Its events are destroyed, unless their context has
 * been. */
void timer_discard(struct stream_timer *timer, bool context_is_gone);

/* For a loop over every timer that has ever been used. Neither locks one. */
struct stream_timer *timers_begin(void);
struct stream_timer *timers_end(void);

#endif
