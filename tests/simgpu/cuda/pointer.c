/* Questions about an address. */
#include "memory.h"

enum {
	POINTER_CONTEXT = 1,
	POINTER_MEMORY_TYPE,
	POINTER_ON_DEVICE,
	POINTER_ON_HOST,
	POINTER_IS_MANAGED = 8,
	POINTER_ORDINAL,
	POINTER_RANGE_START = 11,
	POINTER_RANGE_SIZE,
	POINTER_POOL = 17,
};

enum { MEMORY_HOST = 1, MEMORY_DEVICE };

API cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr address)
{
	ENTER();

	const struct allocation *allocation = allocation_around(address);

	REQUIRE(allocation, NOT_FOUND);
	if (base)
		*base = allocation->address;
	if (size)
		*size = allocation->size;
	return CUDA_SUCCESS;
}

static CUresult put_word(void *out, uint64_t value)
{
	memcpy(out, &value, sizeof(value));
	return CUDA_SUCCESS;
}

static CUresult put_int(void *out, int value)
{
	memcpy(out, &value, sizeof(value));
	return CUDA_SUCCESS;
}

API cuPointerGetAttribute(void *out, int attribute, CUdeviceptr address)
{
	ENTER();

	const struct allocation *allocation = allocation_around(address);

	REQUIRE(out && allocation, INVALID_VALUE);

	const struct heap *heap = allocation->span->heap;
	const struct device *device =
	    heap->kind == HEAP_RESERVED ? mapping_device(allocation->span, address) : heap->device;
	bool host = heap->kind == HEAP_HOST || (heap->pool && !device);
	bool managed = heap->kind == HEAP_MANAGED ||
	               (heap->pool && heap->pool->props.type == ALLOCATION_MANAGED);

	switch (attribute) {
	case POINTER_CONTEXT:
		return put_word(out, (uintptr_t)heap->context);
	case POINTER_MEMORY_TYPE:
		return put_int(out, host ? MEMORY_HOST : MEMORY_DEVICE);
	case POINTER_ON_DEVICE:
		return put_word(out, address);
	case POINTER_ON_HOST:
		return host || managed ? put_word(out, address) : CUDA_ERROR_INVALID_VALUE;
	case POINTER_IS_MANAGED:
		return put_int(out, managed);
	case POINTER_ORDINAL:
		return put_int(out, device ? (int)(device - devices) : 0);
	case POINTER_RANGE_START:
		return put_word(out, allocation->address);
	case POINTER_RANGE_SIZE:
		return put_word(out, allocation->size);
	case POINTER_POOL:
		return put_word(out, (uintptr_t)heap->pool);
	default:
		return CUDA_ERROR_NOT_SUPPORTED;
	}
}
