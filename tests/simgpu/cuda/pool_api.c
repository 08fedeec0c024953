/* Making, choosing and asking about pools. */
#include "memory.h"

struct choice {
	struct pool *standard, *current;
};

/* By allocation type, and by device; then no location, the host, and its one NUMA node. */
static struct choice choices[2][MAX_CARDS + LOCATION_HOST_NUMA + 1];

static CUresult choose(const CUmemLocation *location, int type, struct choice **out)
{
	struct device *device = NULL;

	REQUIRE(location && (type == ALLOCATION_PINNED || type == ALLOCATION_MANAGED),
	        INVALID_VALUE);
	if (location->type != LOCATION_NONE)
		TRY(location_device(location, &device));

	struct choice *choice = *out =
	    &choices[type - 1][device ? location->id : MAX_CARDS + location->type];

	if (!choice->standard) {
		TRY(pool_new(&(CUmemPoolProps){.type = type, .location = *location},
		             &choice->standard));
		choice->standard->is_default = true;
		choice->current = choice->standard;
	}
	return CUDA_SUCCESS;
}

CUresult pool_current(const CUmemLocation *location, int type, struct pool **out)
{
	struct choice *choice;

	TRY(choose(location, type, &choice));
	*out = choice->current;
	return CUDA_SUCCESS;
}

API cuMemGetMemPool(CUmemoryPool *out, const CUmemLocation *location, int type)
{
	ENTER();
	REQUIRE(out, INVALID_VALUE);
	return pool_current(location, type, out);
}

API cuMemGetDefaultMemPool(CUmemoryPool *out, const CUmemLocation *location, int type)
{
	struct choice *choice;

	ENTER();
	REQUIRE(out, INVALID_VALUE);
	TRY(choose(location, type, &choice));
	*out = choice->standard;
	return CUDA_SUCCESS;
}

API cuMemSetMemPool(const CUmemLocation *location, int type, CUmemoryPool pool)
{
	struct choice *choice, *own;

	ENTER();
	REQUIRE(object_is(pool, KIND_POOL) && !pool->imported, INVALID_VALUE);
	TRY(choose(location, type, &choice));
	TRY(choose(&pool->props.location, pool->props.type, &own));
	REQUIRE(choice == own, INVALID_VALUE);
	choice->current = pool;
	return CUDA_SUCCESS;
}

#define PINNED_ON(ordinal) &(CUmemLocation){LOCATION_DEVICE, ordinal}, ALLOCATION_PINNED

SAME_AS(cuMemGetMemPool, cuDeviceGetMemPool, (out, PINNED_ON(ordinal)), CUmemoryPool *out,
        CUdevice ordinal)
SAME_AS(cuMemGetDefaultMemPool, cuDeviceGetDefaultMemPool, (out, PINNED_ON(ordinal)),
        CUmemoryPool *out, CUdevice ordinal)
SAME_AS(cuMemSetMemPool, cuDeviceSetMemPool, (PINNED_ON(ordinal), pool), CUdevice ordinal,
        CUmemoryPool pool)

API cuMemPoolCreate(CUmemoryPool *out, const CUmemPoolProps *props)
{
	ENTER();
	REQUIRE(out && props, INVALID_VALUE);
	return pool_new(props, out);
}

#define ENTER_POOL(valid)                                                                          \
	ENTER();                                                                                   \
	REQUIRE(object_is(pool, KIND_POOL) && (valid), INVALID_VALUE)

API cuMemPoolDestroy(CUmemoryPool pool)
{
	ENTER_POOL(!pool->is_default);
	for (size_t type = 0; type < COUNT(choices); type++)
		for (size_t place = 0; place < COUNT(choices[0]); place++)
			if (choices[type][place].current == pool)
				choices[type][place].current = choices[type][place].standard;
	pool_destroy(pool);
	return CUDA_SUCCESS;
}

API cuMemPoolTrimTo(CUmemoryPool pool, size_t keep)
{
	ENTER_POOL(true);
	pool_trim(pool, keep);
	return CUDA_SUCCESS;
}

API cuMemPoolSetAccess(CUmemoryPool pool, const void *access, size_t count)
{
	ENTER_POOL(access || !count);
	return CUDA_SUCCESS;
}

API cuMemPoolGetAttribute(CUmemoryPool pool, int attribute, void *out)
{
	ENTER_POOL(out && attribute > 0 && attribute <= POOL_MAX_SIZE);

	const uint64_t values[] = {
	    [POOL_RELEASE_THRESHOLD] = pool->threshold,
	    [POOL_RESERVED] = pool->memory.reserved,
	    [POOL_RESERVED_HIGH] = pool->memory.reserved_high,
	    [POOL_USED] = pool->memory.used,
	    [POOL_USED_HIGH] = pool->memory.used_high,
	    [POOL_ALLOCATION_TYPE] = pool->props.type,
	    [POOL_HANDLE_TYPES] = pool->props.handle_types,
	    [POOL_LOCATION_ID] = pool->props.location.id,
	    [POOL_LOCATION_TYPE] = pool->props.location.type,
	    [POOL_MAX_SIZE] = pool->props.max_size,
	};

	if (attribute < POOL_RELEASE_THRESHOLD)
		*(int *)out = pool->reuse[attribute];
	else if (attribute >= POOL_ALLOCATION_TYPE && attribute <= POOL_LOCATION_TYPE)
		*(int *)out = (int)values[attribute];
	else
		*(uint64_t *)out = values[attribute];
	return CUDA_SUCCESS;
}

API cuMemPoolSetAttribute(CUmemoryPool pool, int attribute, const void *value)
{
	ENTER_POOL(value && attribute > 0);
	if (attribute < POOL_RELEASE_THRESHOLD)
		pool->reuse[attribute] = *(const int *)value;
	else if (attribute == POOL_RELEASE_THRESHOLD)
		pool->threshold = *(const uint64_t *)value;
	else if (attribute == POOL_RESERVED_HIGH && !*(const uint64_t *)value)
		pool->memory.reserved_high = pool->memory.reserved;
	else if (attribute == POOL_USED_HIGH && !*(const uint64_t *)value)
		pool->memory.used_high = pool->memory.used;
	else
		return CUDA_ERROR_INVALID_VALUE;
	return CUDA_SUCCESS;
}
