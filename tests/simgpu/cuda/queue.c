/* A context's side of the timeline: queueing ops, and waiting for them. */
#include <signal.h>

#include "../timeline.h"
#include "work.h"

enum {
	/* A prediction fails if another process dies, and cannot tell when a blocked op will go. */
	LONGEST_SLEEP_NS = 4000000,
	BLOCKED_SLEEP_NS = 250000,
	/* A sleep ends late by the kernel's timer slack and a little more, so the rest is spun. */
	SPIN_NS = 70000,
};

static CUresult open_queue(struct context *context)
{
	struct queue *queue = &context->queue;
	struct message message = {.verb = ASK_OPEN_LANE};

	REQUIRE(device_ask(context->device, &message, NULL) == GRANTED, DEVICE_UNAVAILABLE);
	queue->lane_index = message.words[0];
	queue->engine = message.words[1];
	queue->lane = &node->lanes[queue->lane_index];
	/* Counting on from the lane's last owner keeps every op's PENDING value unique. */
	queue->tail = queue->retired = LOAD(queue->lane->tail);
	queue->events = host_alloc(QUEUE_DEPTH * sizeof(void *));
	return CUDA_SUCCESS;
}

void queue_close(struct context *context)
{
	struct queue *queue = &context->queue;

	if (queue->lane)
		device_ask(context->device,
		           &(struct message){.verb = ASK_CLOSE_LANE, .words = {queue->lane_index}},
		           NULL);
	free(queue->events);
	*queue = (struct queue){0};
}

static bool may_be_blocked(const struct queue *queue)
{
	return queue->retired < queue->last_blocker;
}

static const struct snapshot *retire(struct context *context)
{
	struct queue *queue = &context->queue;

	/* Our kernel may be waiting for one on a card whose timeline nobody is looking at. */
	if (may_be_blocked(queue) && timeline_now() - queue->nudged >= BLOCKED_SLEEP_NS) {
		device_ask(NULL, &(struct message){.verb = ASK_ADVANCE}, NULL);
		queue->nudged = timeline_now();
	}

	const struct snapshot *snapshot = timeline_advance(node, queue->engine, queue->lane_index);
	const struct member *member = timeline_member(snapshot, queue->lane_index);

	while (member && queue->retired < member->head) {
		uint64_t slot = queue->retired++ % QUEUE_DEPTH;
		struct event *event = queue->events[slot];

		if (event && event->mark.id == context->id && event->mark.ops == queue->retired)
			event->time = LOAD(queue->lane->ops[slot].end);
	}
	return snapshot;
}

static bool known_passed(struct mark mark)
{
	return !mark.id || mark.context->id != mark.id || mark.context->queue.retired >= mark.ops;
}

bool queue_passed(struct mark mark)
{
	if (!known_passed(mark))
		retire(mark.context);
	return known_passed(mark);
}

void queue_wait(struct mark mark)
{
	while (!known_passed(mark)) {
		const struct snapshot *snapshot = retire(mark.context);
		const struct queue *queue = &mark.context->queue;

		if (known_passed(mark))
			return;

		uint64_t horizon =
		    snapshot->time + (may_be_blocked(queue) ? BLOCKED_SLEEP_NS : LONGEST_SLEEP_NS);
		uint64_t end =
		    timeline_predict(node, snapshot, queue->lane_index, mark.ops, horizon);
		uint64_t wake = end < horizon ? end - SPIN_NS : end;

		pthread_mutex_unlock(&driver_lock);

		uint64_t now = timeline_now();

		if (wake > now)
			link_sleep(wake - now);
		while (timeline_now() < end)
			;
		pthread_mutex_lock(&driver_lock);
	}
}

static CUresult make_room(struct context *context)
{
	struct queue *queue = &context->queue;
	uint64_t id = context->id;

	if (!queue->lane)
		TRY(open_queue(context));
	while (context->id == id && queue->tail - queue->retired == QUEUE_DEPTH) {
		struct mark some_room = mark_of(context, queue->retired + 1);
		uint64_t ns = 0;

		/* Waking for each short kernel would cost the host more than a real driver does. */
		while (ns < 1000000 && some_room.ops - queue->retired < QUEUE_DEPTH / 8) {
			ns += queue->lane->ops[(some_room.ops - 1) % QUEUE_DEPTH].ns;
			some_room.ops += ns < 1000000;
		}
		queue_wait(some_room);
	}
	return context->id == id ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

CUresult queue_push(struct stream *stream, const struct op *op, struct event *event)
{
	struct context *context = stream->object.context;
	struct queue *queue = &context->queue;

	TRY(make_room(context));

	struct op *slot = &queue->lane->ops[queue->tail % QUEUE_DEPTH];

	*slot = *op;
	slot->end = PENDING(queue->tail);
	slot->ready = op->ready ? op->ready : timeline_now();
	queue->events[queue->tail % QUEUE_DEPTH] = event;
	stream->mark = ++queue->tail;
	STORE(queue->lane->tail, queue->tail);
	if (!(stream->flags & CU_STREAM_NON_BLOCKING))
		context->legacy.mark = queue->tail;
	if (stream == &context->legacy)
		context->barrier = queue->tail;
	if (op->step || op->ready == NEVER)
		queue->last_blocker = queue->tail;
	if (event)
		event->mark = mark_of(context, queue->tail);
	return CUDA_SUCCESS;
}

struct hold {
	struct mark until, own; /* `own` is just before the op that it holds */
	struct work host;
};

static void *keep_hold(void *argument)
{
	struct hold *hold = argument;
	const struct work *work = &hold->host;

	pthread_mutex_lock(&driver_lock);
	queue_wait(hold->until);
	queue_wait(hold->own);
	pthread_mutex_unlock(&driver_lock);
	if (work->host.function)
		work->host.function(work->host.data);
	if (work->host.callback)
		work->host.callback(work->host.handle, CUDA_SUCCESS, work->host.data);
	pthread_mutex_lock(&driver_lock);
	if (hold->own.context->id == hold->own.id)
		STORE(hold->own.context->queue.lane->ops[hold->own.ops % QUEUE_DEPTH].ready,
		      timeline_now());
	free(hold);
	pthread_mutex_unlock(&driver_lock);
	return NULL;
}

CUresult queue_hold(struct stream *stream, struct mark until, const struct work *host)
{
	struct context *context = stream->object.context;
	sigset_t all, before;
	pthread_t thread;

	TRY(queue_push(stream, &(struct op){.ready = NEVER}, NULL));

	struct hold *hold = host_alloc(sizeof(*hold));

	hold->until = until;
	hold->own = mark_of(context, context->queue.tail - 1);
	if (host)
		hold->host = *host;
	sigfillset(&all);
	sigprocmask(SIG_SETMASK, &all, &before);
	if (pthread_create(&thread, NULL, keep_hold, hold))
		abort();
	sigprocmask(SIG_SETMASK, &before, NULL);
	pthread_detach(thread);
	return CUDA_SUCCESS;
}
