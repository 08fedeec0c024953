/* Events, which the card stamps when its context's work reaches them. */
#include "../timeline.h"
#include "work.h"

#define ENTER_EVENT(event)                                                                         \
	ENTER();                                                                                   \
	REQUIRE(object_is(event, KIND_EVENT), INVALID_HANDLE)

API cuEventCreate(CUevent *out, unsigned flags)
{
	ENTER_CONTEXT();
	REQUIRE(out && flags < 8, INVALID_VALUE);
	*out = object_new(KIND_EVENT, sizeof(**out), context);
	(*out)->flags = flags;
	return CUDA_SUCCESS;
}

API cuEventDestroy_v2(CUevent event)
{
	ENTER_EVENT(event);
	object_free(event);
	return CUDA_SUCCESS;
}

SAME_AS(cuEventDestroy_v2, cuEventDestroy, (event), CUevent event)

CUresult event_record(struct stream *stream, struct event *event)
{
	struct context *context = stream->object.context;

	REQUIRE(object_is(event, KIND_EVENT) && event->object.context == context, INVALID_HANDLE);

	uint64_t ns = event->flags & CU_EVENT_DISABLE_TIMING ? 0 : LOAD(node->knobs.event_ns);

	link_spin(ns);
	event->recorded = true;
	event->capture_id = 0;
	if ((node->instant || LOAD(node->knobs.events_skip_turn)) &&
	    queue_passed(mark_of(context, context->queue.tail))) {
		event->mark = (struct mark){0};
		event->time = timeline_now();
		return CUDA_SUCCESS;
	}
	return queue_push(stream, &(struct op){.ns = ns}, event);
}

CUresult event_await(struct stream *stream, struct event *event)
{
	REQUIRE(object_is(event, KIND_EVENT), INVALID_HANDLE);
	if (queue_passed(event->mark))
		return CUDA_SUCCESS;
	if (event->mark.context != stream->object.context)
		return queue_hold(stream, event->mark, NULL);
	stream->mark = greater(stream->mark, event->mark.ops);
	return CUDA_SUCCESS;
}

STREAM_API(cuEventRecordWithFlags, (event, handle, flags), CUevent event, CUstream handle,
           unsigned flags)
{
	struct stream *stream;

	ENTER_EVENT(event);
	TRY(stream_use(handle, &stream));
	REQUIRE(stream->capture || !flags, ILLEGAL_STATE);
	if (stream->capture && flags != CU_EVENT_EXTERNAL)
		return capture_record(stream, event);
	return stream_submit(stream, &(struct work){NODE_EVENT_RECORD, .event = event});
}

STREAM_API(cuEventRecord, (event, handle), CUevent event, CUstream handle)
{
	return cuEventRecordWithFlags(event, handle, 0);
}

API cuCtxRecordEvent(CUcontext context, CUevent event)
{
	ENTER_EVENT(event);
	TRY(context_check(context));
	TRY(capture_forbid_context(context));
	return event_record(&context->legacy, event);
}

API cuCtxWaitEvent(CUcontext context, CUevent event)
{
	ENTER_EVENT(event);
	TRY(context_check(context));
	TRY(capture_forbid_context(context));
	TRY(capture_forbid_event(event));
	return event_await(&context->legacy, event);
}

STREAM_API(cuStreamWaitEvent, (handle, event, flags), CUstream handle, CUevent event,
           unsigned flags)
{
	struct stream *stream;

	ENTER_EVENT(event);
	TRY(stream_use(handle, &stream));
	if (flags != CU_EVENT_EXTERNAL && (stream->capture || event->capture_id))
		return capture_await(stream, event);
	return stream_submit(stream, &(struct work){NODE_WAIT_EVENT, .event = event});
}

static CUresult may_ask_about(const struct event *event)
{
	TRY(context_check(event->object.context));
	TRY(capture_forbid_event(event));
	return capture_forbid_unsafe_call();
}

API cuEventQuery(CUevent event)
{
	ENTER_EVENT(event);
	TRY(may_ask_about(event));
	return queue_passed(event->mark) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

API cuEventSynchronize(CUevent event)
{
	ENTER_EVENT(event);
	TRY(may_ask_about(event));
	queue_wait(event->mark);
	pools_settle();
	return CUDA_SUCCESS;
}

API cuEventElapsedTime_v2(float *milliseconds, CUevent start, CUevent end)
{
	ENTER_EVENT(start);
	REQUIRE(object_is(end, KIND_EVENT), INVALID_HANDLE);
	REQUIRE(milliseconds, INVALID_VALUE);
	TRY(capture_forbid_event(start));
	TRY(capture_forbid_event(end));
	REQUIRE(start->recorded && end->recorded && start->object.context == end->object.context &&
	            !((start->flags | end->flags) & CU_EVENT_DISABLE_TIMING),
	        INVALID_HANDLE);
	REQUIRE(queue_passed(start->mark) && queue_passed(end->mark), NOT_READY);
	*milliseconds = (float)((double)(int64_t)(end->time - start->time) / 1e6);
	return CUDA_SUCCESS;
}

SAME_AS(cuEventElapsedTime_v2, cuEventElapsedTime, (milliseconds, start, end), float *milliseconds,
        CUevent start, CUevent end)
