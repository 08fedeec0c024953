/* Streams, and running work in them. */
#include "work.h"

enum { HIGHEST_PRIORITY = -5 };

static struct stream *thread_stream(struct context *context)
{
	static __thread struct stream *last;
	static __thread uint64_t last_id;

	if (last_id == context->id)
		return last;
	last_id = context->id;
	for (struct object *each = LIST_FIRST(&context->objects); each;
	     each = LIST_NEXT(each, link)) {
		last = (struct stream *)each;
		if (object_is(each, KIND_STREAM) && last->thread == pthread_self())
			return last;
	}
	last = object_new(KIND_STREAM, sizeof(*last), context);
	last->thread = pthread_self();
	return last;
}

CUresult stream_find(CUstream handle, struct stream **out)
{
	if ((uintptr_t)handle > (uintptr_t)CU_STREAM_PER_THREAD) {
		REQUIRE(object_is(handle, KIND_STREAM), INVALID_HANDLE);
		*out = handle;
		return context_check(handle->object.context);
	}
	TRY(context_check(current_context));
	*out = handle == CU_STREAM_PER_THREAD ? thread_stream(current_context)
	                                      : &current_context->legacy;
	return CUDA_SUCCESS;
}

CUresult stream_use(CUstream handle, struct stream **out)
{
	TRY(stream_find(handle, out));

	const struct context *context = (*out)->object.context;

	return capture_count && *out == &context->legacy ? capture_forbid_legacy(context)
	                                                 : CUDA_SUCCESS;
}

CUresult stream_run(struct stream *stream, const struct work *work)
{
	/* Work on a blocking stream comes after the legacy stream's, even if it takes no time. */
	if (!(stream->flags & CU_STREAM_NON_BLOCKING))
		stream->mark = greater(stream->mark, stream->object.context->barrier);
	switch (work->type) {
	case NODE_KERNEL:
		return node->instant ? CUDA_SUCCESS : queue_push(stream, &work->kernel.op, NULL);
	case NODE_MEMCPY:
	case NODE_MEMSET:
		return copy_run(work);
	case NODE_HOST:
		return queue_hold(stream, (struct mark){0}, work);
	case NODE_EVENT_RECORD:
		return event_record(stream, work->event);
	case NODE_WAIT_EVENT:
		return event_await(stream, work->event);
	default:
		return CUDA_SUCCESS;
	}
}

CUresult stream_submit(struct stream *stream, const struct work *work)
{
	return stream->capture ? capture_add(stream, work) : stream_run(stream, work);
}

API cuStreamCreateWithPriority(CUstream *out, unsigned flags, int priority)
{
	ENTER_CONTEXT();
	REQUIRE(out && flags <= CU_STREAM_NON_BLOCKING, INVALID_VALUE);
	*out = object_new(KIND_STREAM, sizeof(**out), context);
	(*out)->flags = flags;
	(*out)->green = current_green;
	if (priority < 0)
		(*out)->priority = priority < HIGHEST_PRIORITY ? HIGHEST_PRIORITY : priority;
	return CUDA_SUCCESS;
}

SAME_AS(cuStreamCreateWithPriority, cuStreamCreate, (out, flags, 0), CUstream *out, unsigned flags)

API cuCtxGetStreamPriorityRange(int *least, int *greatest)
{
	ENTER_CONTEXT();
	if (least)
		*least = 0;
	if (greatest)
		*greatest = HIGHEST_PRIORITY;
	return CUDA_SUCCESS;
}

API cuStreamDestroy_v2(CUstream stream)
{
	ENTER();
	REQUIRE(object_is(stream, KIND_STREAM), INVALID_HANDLE);
	capture_abandon(stream);
	object_free(stream);
	return CUDA_SUCCESS;
}

SAME_AS(cuStreamDestroy_v2, cuStreamDestroy, (stream), CUstream stream)

static CUresult end_of(CUstream handle, struct mark *out)
{
	struct stream *stream;

	TRY(stream_use(handle, &stream));
	TRY(capture_forbid_stream(stream));
	TRY(capture_forbid_unsafe_call());
	*out = mark_of(stream->object.context, stream->mark);
	return CUDA_SUCCESS;
}

STREAM_API(cuStreamQuery, (handle), CUstream handle)
{
	struct mark end;

	ENTER();
	TRY(end_of(handle, &end));
	return queue_passed(end) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

STREAM_API(cuStreamSynchronize, (handle), CUstream handle)
{
	struct mark end;

	ENTER();
	TRY(end_of(handle, &end));
	queue_wait(end);
	pools_settle();
	return CUDA_SUCCESS;
}

#define STREAM_GETTER(name, type, value)                                                           \
	STREAM_API(name, (handle, out), CUstream handle, __typeof__(type) *out)                    \
	{                                                                                          \
		struct stream *stream;                                                             \
		ENTER();                                                                           \
		REQUIRE(out, INVALID_VALUE);                                                       \
		TRY(stream_find(handle, &stream));                                                 \
		*out = (value);                                                                    \
		return CUDA_SUCCESS;                                                               \
	}

STREAM_GETTER(cuStreamGetDevice, CUdevice, (CUdevice)(stream->object.context->device - devices))
STREAM_GETTER(cuStreamGetFlags, unsigned, stream->flags)
STREAM_GETTER(cuStreamGetPriority, int, stream->priority)

STREAM_API(cuStreamGetCtx_v2, (handle, out, green), CUstream handle, CUcontext *out,
           CUgreenCtx *green)
{
	struct stream *stream;

	ENTER();
	REQUIRE(out, INVALID_VALUE);
	TRY(stream_find(handle, &stream));
	*out = stream->object.context;
	if (green)
		*green = stream == handle ? stream->green : current_green;
	return CUDA_SUCCESS;
}

/* As on the 12.x drivers, this form fails for a green context's stream. */
STREAM_API(cuStreamGetCtx, (handle, out), CUstream handle, CUcontext *out)
{
	CUgreenCtx green;

	TRY(cuStreamGetCtx_v2(handle, out, &green));
	REQUIRE(!green || !object_is(handle, KIND_STREAM), NOT_SUPPORTED);
	if (green)
		*out = (CUcontext)green;
	return CUDA_SUCCESS;
}

STREAM_API(cuLaunchHostFunc, (handle, function, data), CUstream handle, void (*function)(void *),
           void *data)
{
	struct stream *stream;

	ENTER();
	REQUIRE(function, INVALID_VALUE);
	TRY(stream_use(handle, &stream));
	return stream_submit(
	    stream, &(struct work){NODE_HOST, .host = {.function = function, .data = data}});
}

STREAM_API(cuLaunchHostFunc_v2, (handle, function, data, mode), CUstream handle,
           void (*function)(void *), void *data, unsigned mode UNUSED)
{
	return cuLaunchHostFunc(handle, function, data);
}

STREAM_API(cuStreamAddCallback, (handle, callback, data, flags), CUstream handle,
           void (*callback)(CUstream, CUresult, void *), void *data, unsigned flags)
{
	struct stream *stream;

	ENTER();
	REQUIRE(callback && !flags, INVALID_VALUE);
	TRY(stream_use(handle, &stream));
	TRY(capture_forbid_stream(stream));
	return stream_run(stream,
	                  &(struct work){NODE_HOST, .host = {NULL, callback, handle, data}});
}
