/*
 * How pools take and keep memory. A pool grows in chunks, and remaps its pages, so that all that
 * is freed can be used again. It shrinks only when trimmed or at a synchronisation.
 */
#include "work.h"

#define POOL_CHUNK (32 * MIB)

static LIST_HEAD(, pool) pools;

CUresult reserve_grow(struct reserve *reserve, struct device *device, bool managed, uint64_t need)
{
	if (need <= reserve->reserved)
		return CUDA_SUCCESS;

	uint64_t more = round_up(need, POOL_CHUNK) - reserve->reserved;

	if (device && managed) {
		TRY(account_open(device));
		account_add_managed(device, more);
	} else if (device) {
		TRY(account_take(device, more));
	}
	reserve->reserved += more;
	reserve->reserved_high = greater(reserve->reserved_high, reserve->reserved);
	return CUDA_SUCCESS;
}

void reserve_shrink(struct reserve *reserve, struct device *device, bool managed, uint64_t keep)
{
	if (keep >= reserve->reserved)
		return;

	uint64_t less = reserve->reserved - round_up(greater(keep, reserve->used), POOL_CHUNK);

	if (device && managed)
		account_add_managed(device, -less);
	else if (device)
		account_give(device, less);
	reserve->reserved -= less;
}

CUresult location_device(const CUmemLocation *location, struct device **out)
{
	*out = NULL;
	if (location->type == LOCATION_DEVICE)
		return device_get(location->id, out);
	if (location->type == LOCATION_LOCALITY_DOMAIN)
		return device_get(location->id & 0xff, out);
	REQUIRE(location->type == LOCATION_HOST ||
	            (location->type == LOCATION_HOST_NUMA && !location->id),
	        INVALID_VALUE);
	return CUDA_SUCCESS;
}

static bool is_managed(const struct pool *pool)
{
	return pool->props.type == ALLOCATION_MANAGED;
}

CUresult pool_new(const CUmemPoolProps *props, struct pool **out)
{
	struct device *device = NULL;
	bool managed = props->type == ALLOCATION_MANAGED;

	REQUIRE(managed || props->type == ALLOCATION_PINNED, INVALID_VALUE);
	if (!managed || props->location.type != LOCATION_NONE)
		TRY(location_device(&props->location, &device));
	/* Managed memory may move to a card wherever it prefers to be. */
	if (managed && !device)
		device = current_context ? current_context->device : &devices[0];

	struct pool *pool = *out = object_new(KIND_POOL, sizeof(*pool), NULL);

	pool->props = *props;
	pool->heap = (struct heap){.kind = HEAP_POOL, .device = device, .pool = pool};
	for (int policy = 1; policy < POOL_RELEASE_THRESHOLD; policy++)
		pool->reuse[policy] = 1;
	LIST_INSERT_HEAD(&pools, pool, link);
	return CUDA_SUCCESS;
}

void pool_trim(struct pool *pool, uint64_t keep)
{
	reserve_shrink(&pool->memory, pool->heap.device, is_managed(pool),
	               greater(keep, pool->unsettled));
}

CUresult pool_alloc(struct pool *pool, uint64_t size, CUdeviceptr *out)
{
	struct reserve *memory = &pool->memory;
	struct allocation *allocation;
	uint64_t before = memory->reserved, need = memory->used + round_up(size, GRAIN);

	REQUIRE(size <= LARGEST, OUT_OF_MEMORY);
	REQUIRE(!pool->props.max_size || need <= pool->props.max_size, OUT_OF_MEMORY);
	TRY(reserve_grow(memory, pool->heap.device, is_managed(pool), need));
	if (heap_alloc(&pool->heap, size, &allocation)) {
		pool_trim(pool, before);
		return CUDA_ERROR_OUT_OF_MEMORY;
	}
	memory->used = need;
	memory->used_high = greater(memory->used_high, need);
	*out = allocation->address;
	return CUDA_SUCCESS;
}

/* A destroyed pool lasts, without a handle, until its last allocation is freed. */
void pool_destroy(struct pool *pool)
{
	pool->object.magic = 0;
	pool->threshold = pool->unsettled = 0;
	pool_trim(pool, 0);
	if (pool->memory.used)
		return;
	heap_clear(&pool->heap);
	LIST_REMOVE(pool, link);
	pool->object.magic = KIND_MAGIC + KIND_POOL;
	object_free(pool);
}

void pool_free(struct allocation *allocation, const struct stream *stream)
{
	struct pool *pool = allocation->span->heap->pool;

	if (stream) {
		pool->unsettled = greater(pool->unsettled, pool->memory.used);
		pool->freed_in = stream->object.context;
		pool->freed_in_id = pool->freed_in->id;
		pool->freed_mark = stream->mark;
	}
	pool->memory.used -= round_up(allocation->size, GRAIN);
	heap_free(allocation);
	if (!object_is(pool, KIND_POOL))
		pool_destroy(pool);
	else if (!stream)
		pool_trim(pool, pool->threshold);
}

void pools_settle(void)
{
	for (struct pool *pool = LIST_FIRST(&pools); pool; pool = LIST_NEXT(pool, link)) {
		if (pool->unsettled && queue_passed((struct mark){pool->freed_in, pool->freed_in_id,
		                                                  pool->freed_mark}))
			pool->unsettled = 0;
		pool_trim(pool, pool->threshold);
	}
}
