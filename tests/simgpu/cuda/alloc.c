/* Plain, pitched, managed and host memory, which belong to a context. */
#include "work.h"

static CUresult allocate(enum heap_kind kind, CUdeviceptr *out, size_t size)
{
	struct allocation *allocation;

	ENTER_CONTEXT();
	REQUIRE(out && size, INVALID_VALUE);
	if (capture_count)
		TRY(capture_forbid_unsafe_call());
	/* As it may on a GB10. It is given back with the context. */
	if (kind == HEAP_HOST && LOAD(context->device->card->pinned_counts))
		TRY(context_take(context, size));
	TRY(heap_alloc(&context->heaps[kind], size, &allocation));
	*out = allocation->address;
	return CUDA_SUCCESS;
}

SAME_AS(allocate, cuMemAlloc_v2, (HEAP_DEVICE, out, size), CUdeviceptr *out, size_t size)
SAME_AS(allocate, cuMemAllocHost_v2, (HEAP_HOST, out, size), CUdeviceptr *out, size_t size)
SAME_AS(allocate, cuMemHostAlloc, (HEAP_HOST, out, size), CUdeviceptr *out, size_t size,
        unsigned flags UNUSED)

API cuMemAllocManaged(CUdeviceptr *out, size_t size, unsigned attach)
{
	REQUIRE(attach == 1 || attach == 2, INVALID_VALUE);
	return allocate(HEAP_MANAGED, out, size);
}

API cuMemAllocPitch_v2(CUdeviceptr *out, size_t *pitch, size_t width, size_t height,
                       unsigned element)
{
	size_t size;

	REQUIRE(pitch && (element == 4 || element == 8 || element == 16), INVALID_VALUE);
	REQUIRE(width <= LARGEST && !__builtin_mul_overflow(round_up(width, GRAIN), height, &size),
	        OUT_OF_MEMORY);
	TRY(allocate(HEAP_DEVICE, out, size));
	*pitch = round_up(width, GRAIN);
	return CUDA_SUCCESS;
}

CUresult allocation_free(struct allocation *allocation, const struct stream *stream)
{
	REQUIRE(allocation, INVALID_VALUE);
	switch (allocation->span->heap->kind) {
	case HEAP_DEVICE:
	case HEAP_MANAGED:
	case HEAP_IMPORTED:
		heap_free(allocation);
		return CUDA_SUCCESS;
	case HEAP_POOL:
		pool_free(allocation, stream);
		return CUDA_SUCCESS;
	case HEAP_GRAPH:
		REQUIRE(allocation->mapped, INVALID_VALUE);
		graph_memory_unmap(allocation);
		return CUDA_SUCCESS;
	default:
		return CUDA_ERROR_INVALID_VALUE;
	}
}

/* Waits for the work of the context that owns the memory. It needs no context itself. */
API cuMemFree_v2(CUdeviceptr address)
{
	ENTER();
	if (!address)
		return CUDA_SUCCESS;
	if (capture_count)
		TRY(capture_forbid_unsafe_call());

	struct allocation *allocation = allocation_at(address);
	struct context *owner = allocation ? allocation->span->heap->context : NULL;

	if (owner && !queue_idle(owner)) {
		queue_wait(mark_of(owner, owner->queue.tail));
		allocation = allocation_at(address);
	}
	return allocation_free(allocation, NULL);
}

API cuMemFreeHost(CUdeviceptr address)
{
	ENTER();

	struct allocation *allocation = allocation_at(address);

	REQUIRE(allocation && allocation->span->heap->kind == HEAP_HOST, INVALID_VALUE);
	heap_free(allocation);
	return CUDA_SUCCESS;
}

/* The host's memory is the simulated card's too, so there is nothing to pin, map or move. */
static CUresult accept_range(CUdeviceptr address)
{
	ENTER_CONTEXT();
	REQUIRE(address, INVALID_VALUE);
	return CUDA_SUCCESS;
}

SAME_AS(accept_range, cuMemHostRegister_v2, (address), CUdeviceptr address)
SAME_AS(accept_range, cuMemHostUnregister, (address), CUdeviceptr address)
SAME_AS(accept_range, cuMemAdvise, (address), CUdeviceptr address)
SAME_AS(accept_range, cuMemAdvise_v2, (address), CUdeviceptr address)
SAME_AS(accept_range, cuMemPrefetchAsync, (address), CUdeviceptr address)
SAME_AS(accept_range, cuMemPrefetchAsync_ptsz, (address), CUdeviceptr address)
SAME_AS(accept_range, cuMemPrefetchAsync_v2, (address), CUdeviceptr address)
SAME_AS(accept_range, cuMemPrefetchAsync_v2_ptsz, (address), CUdeviceptr address)

API cuMemHostGetDevicePointer_v2(CUdeviceptr *out, CUdeviceptr address, unsigned flags)
{
	REQUIRE(out && !flags, INVALID_VALUE);
	TRY(accept_range(address));
	*out = address;
	return CUDA_SUCCESS;
}

/* The first versions have 32-bit pointers, and refuse a context made by any later call. */
static CUresult too_old(void)
{
	ENTER();
	return CUDA_ERROR_INVALID_CONTEXT;
}

SAME_AS(too_old, cuMemAlloc, (), void)
SAME_AS(too_old, cuMemAllocPitch, (), void)
SAME_AS(too_old, cuMemFree, (), void)
SAME_AS(too_old, cuMemGetInfo, (), void)
SAME_AS(too_old, cuArrayCreate, (), void)
SAME_AS(too_old, cuArray3DCreate, (), void)
