/* Allocation in stream order: from a pool, or under capture as a node of the graph. */
#include "work.h"

static CUresult allocate(CUdeviceptr *out, size_t size, struct pool *pool, struct stream *stream)
{
	REQUIRE(out && object_is(pool, KIND_POOL) && !pool->imported, INVALID_VALUE);
	*out = 0;
	if (!size)
		return CUDA_SUCCESS;
	if (!stream->capture)
		return pool_alloc(pool, size, out);

	struct work work = {.type = NODE_MEM_ALLOC};

	REQUIRE(pool->heap.device && pool->props.type == ALLOCATION_PINNED, NOT_SUPPORTED);
	TRY(graph_memory_new(pool->heap.device, size, &work.memory));

	CUresult result = capture_add(stream, &work);

	*out = result ? 0 : work.memory->address;
	graph_memory_forget(work.memory);
	return result;
}

STREAM_API(cuMemAllocAsync, (out, size, handle), CUdeviceptr *out, size_t size, CUstream handle)
{
	struct stream *stream;
	struct pool *pool;

	ENTER();
	TRY(stream_use(handle, &stream));

	CUmemLocation location = {LOCATION_DEVICE, (int)(stream->object.context->device - devices)};

	TRY(pool_current(&location, ALLOCATION_PINNED, &pool));
	return allocate(out, size, pool, stream);
}

STREAM_API(cuMemAllocFromPoolAsync, (out, size, pool, handle), CUdeviceptr *out, size_t size,
           CUmemoryPool pool, CUstream handle)
{
	struct stream *stream;

	ENTER();
	TRY(stream_use(handle, &stream));
	return allocate(out, size, pool, stream);
}

STREAM_API(cuMemFreeAsync, (address, handle), CUdeviceptr address, CUstream handle)
{
	struct stream *stream;

	ENTER();
	TRY(stream_use(handle, &stream));
	if (!address)
		return CUDA_SUCCESS;

	struct allocation *allocation = allocation_at(address);

	if (!stream->capture)
		return allocation_free(allocation, stream);
	REQUIRE(allocation && allocation->span->heap->kind == HEAP_GRAPH, INVALID_VALUE);
	return capture_add(stream, &(struct work){NODE_MEM_FREE, .memory = allocation});
}
