/* A context's life, and the memory that it takes where no allocation call shows it. */
#include "work.h"

enum { LIMIT_STACK, LIMIT_PRINTF, LIMIT_HEAP, LIMIT_SYNC_DEPTH, LIMIT_PENDING_LAUNCHES };

static const size_t default_limits[LIMITS] = {1024, MIB, 8 * MIB, 2, 2048, 64, 0};

static uint64_t in_units(uint64_t bytes)
{
	return round_up(bytes, 1 << UNIT_SHIFT);
}

CUresult context_take(struct context *context, uint64_t bytes)
{
	TRY(account_take(context->device, bytes));
	context->unseen += in_units(bytes);
	return CUDA_SUCCESS;
}

void context_give(struct context *context, uint64_t bytes)
{
	account_give(context->device, bytes);
	context->unseen -= in_units(bytes);
}

CUresult context_start(struct context *context, struct device *device)
{
	static uint64_t last_id;
	uint64_t half = LOAD(node->knobs.context_ns) / 2;

	context->device = device;
	link_sleep(half);
	TRY(context_take(context, LOAD(device->card->context_cost)));
	STORE(device->account->contexts, device->account->contexts + 1);
	link_sleep(half);
	memcpy(context->limits, default_limits, sizeof(default_limits));
	for (int kind = 0; kind < CONTEXT_HEAPS; kind++)
		context->heaps[kind] =
		    (struct heap){.kind = kind, .device = device, .context = context};
	context->legacy = (struct stream){.object.context = context};
	context->barrier = 0;
	context->id = ++last_id;
	LIST_INSERT_HEAD(&active_contexts, context, active);
	return CUDA_SUCCESS;
}

/* Memory from pools, graphs and cuMemCreate outlives the context. */
void context_stop(struct context *context)
{
	struct account *account = context->device->account;

	if (!context->id)
		return;
	context->id = 0;
	LIST_REMOVE(context, active);
	queue_close(context);
	for (struct object *object; (object = LIST_FIRST(&context->objects));) {
		if (object_is(object, KIND_MODULE)) {
			module_free((struct module *)object);
			continue;
		}
		if (object_is(object, KIND_STREAM))
			capture_abandon((struct stream *)object);
		object_free(object);
	}
	for (int kind = 0; kind < CONTEXT_HEAPS; kind++)
		heap_clear(&context->heaps[kind]);
	context_give(context, context->unseen);
	STORE(account->contexts, account->contexts - 1);
}

static CUresult synchronize(struct context *context)
{
	TRY(context_check(context));
	TRY(capture_forbid_context(context));
	queue_wait(mark_of(context, context->queue.tail));
	pools_settle();
	return CUDA_SUCCESS;
}

API cuCtxSynchronize_v2(CUcontext context)
{
	ENTER();
	return synchronize(context ? context : current_context);
}

SAME_AS(cuCtxSynchronize_v2, cuCtxSynchronize, (NULL), void)

/* What a limit costs beyond its default, which is part of the context's own cost. */
static uint64_t limit_cost(const struct context *context, unsigned limit, size_t value)
{
	if (limit > LIMIT_PENDING_LAUNCHES || value <= default_limits[limit])
		return 0;
	value -= default_limits[limit];
	if (limit == LIMIT_STACK)
		value *=
		    (uint64_t)device_sms(context->device) * device_threads_on_sm(context->device);
	if (limit == LIMIT_SYNC_DEPTH)
		value *= 128 * MIB;
	if (limit == LIMIT_PENDING_LAUNCHES)
		value *= 4096;
	return round_up(value, BLOCK);
}

static CUresult set_limit(struct context *context, unsigned limit, size_t value)
{
	REQUIRE(limit < LIMITS, UNSUPPORTED_LIMIT);
	REQUIRE(value <= (limit == LIMIT_STACK ? MIB / 2 : LARGEST), INVALID_VALUE);
	REQUIRE(limit != LIMIT_SYNC_DEPTH || value <= 24, INVALID_VALUE);

	uint64_t before = limit_cost(context, limit, context->limits[limit]);
	uint64_t after = limit_cost(context, limit, value);

	if (after > before)
		TRY(context_take(context, after - before));
	else
		context_give(context, before - after);
	context->limits[limit] = value;
	return CUDA_SUCCESS;
}

CUresult context_grow_stack(struct context *context, size_t bytes)
{
	return bytes > context->limits[LIMIT_STACK] ? set_limit(context, LIMIT_STACK, bytes)
	                                            : CUDA_SUCCESS;
}

API cuCtxSetLimit(unsigned limit, size_t value)
{
	ENTER_CONTEXT();
	return set_limit(context, limit, value);
}

API cuCtxGetLimit(size_t *value, unsigned limit)
{
	ENTER_CONTEXT();
	REQUIRE(value, INVALID_VALUE);
	REQUIRE(limit < LIMITS, UNSUPPORTED_LIMIT);
	*value = context->limits[limit];
	return CUDA_SUCCESS;
}
