/* Copies and fills. No kernel touches memory, so they happen at once and take no GPU time. */
#include <sys/mman.h>

#include "work.h"

enum { PAGE = 4096 };
enum side { TO_DEVICE = 1, FROM_DEVICE = 2 };

/* An address that must be the device's, or that is, has to lie in memory that exists. */
static CUresult check_range(CUdeviceptr address, uint64_t size, bool on_device)
{
	const struct allocation *allocation = allocation_around(address);

	if (!allocation)
		return on_device || !address || span_find(address) ? CUDA_ERROR_INVALID_VALUE
		                                                   : CUDA_SUCCESS;
	REQUIRE(size <= allocation->address + allocation->size - address, INVALID_VALUE);
	REQUIRE(allocation->span->heap->kind != HEAP_RESERVED ||
	            mappings_cover(allocation->span, address, size),
	        INVALID_VALUE);
	return CUDA_SUCCESS;
}

static void fill(const struct span *span, char *to, uint64_t size, uint32_t value, uint32_t width)
{
	/* Zeroing gigabytes must not take them from the host. */
	if (!value && size >= BLOCK && !span->backing && span->heap->kind != HEAP_RESERVED) {
		uint64_t head = round_up((uintptr_t)to, PAGE) - (uintptr_t)to;
		uint64_t pages = (size - head) / PAGE * PAGE;

		memset(to, 0, head);
		madvise(to + head, pages, MADV_DONTNEED);
		memset(to + head + pages, 0, size - head - pages);
		return;
	}
	memcpy(to, &value, width);
	for (uint64_t done = width; done < size; done *= 2)
		memcpy(to + done, to, done < size - done ? done : size - done);
}

CUresult copy_run(const struct work *work)
{
	struct span *span = span_find(work->copy.to);
	uint64_t size = work->copy.size;

	TRY(check_range(work->copy.to, size, work->type == NODE_MEMSET));
	if (span)
		span->written = true;
	if (work->type == NODE_MEMCPY) {
		TRY(check_range(work->copy.from, size, false));
		memmove((void *)work->copy.to, (void *)work->copy.from, size);
	} else if (span) {
		fill(span, (char *)work->copy.to, size, work->copy.value, work->copy.width);
	}
	return CUDA_SUCCESS;
}

static CUresult submit(const struct work *work, int sides, CUstream handle, bool waits)
{
	struct stream *stream;

	ENTER();
	TRY(stream_use(handle, &stream));
	if (!work->copy.size)
		return CUDA_SUCCESS;
	TRY(check_range(work->copy.to, work->copy.size, sides & TO_DEVICE));
	if (work->type == NODE_MEMCPY)
		TRY(check_range(work->copy.from, work->copy.size, sides & FROM_DEVICE));
	if (!waits)
		return stream_submit(stream, work);
	TRY(capture_forbid_stream(stream));
	queue_wait(mark_of(stream->object.context, stream->mark));
	return copy_run(work);
}

static CUresult copy(CUdeviceptr to, CUdeviceptr from, size_t size, int sides, CUstream handle,
                     bool waits)
{
	struct work work = {NODE_MEMCPY, .copy = {.to = to, .from = from, .size = size}};

	return submit(&work, sides, handle, waits);
}

static CUresult set(CUdeviceptr to, uint32_t value, size_t count, uint32_t width, CUstream handle)
{
	struct work work = {
	    NODE_MEMSET, .copy = {.to = to, .size = count * width, .value = value, .width = width}};

	REQUIRE(count <= LARGEST && to % width == 0, INVALID_VALUE);
	return submit(&work, TO_DEVICE, handle, false);
}

#define COPIES(name, async, sides)                                                                 \
	SAME_AS(copy, name, (to, from, size, sides, NULL, true), CUdeviceptr to, CUdeviceptr from, \
	        size_t size)                                                                       \
	SAME_AS(copy, name##_ptds, (to, from, size, sides, CU_STREAM_PER_THREAD, true),            \
	        CUdeviceptr to, CUdeviceptr from, size_t size)                                     \
	STREAM_API(async, (to, from, size, handle), CUdeviceptr to, CUdeviceptr from, size_t size, \
	           CUstream handle)                                                                \
	{                                                                                          \
		return copy(to, from, size, sides, handle, false);                                 \
	}

#define FILLS(name, async, type)                                                                   \
	SAME_AS(set, name, (to, value, count, sizeof(type), NULL), CUdeviceptr to, type value,     \
	        size_t count)                                                                      \
	SAME_AS(set, name##_ptds, (to, value, count, sizeof(type), CU_STREAM_PER_THREAD),          \
	        CUdeviceptr to, type value, size_t count)                                          \
	STREAM_API(async, (to, value, count, handle), CUdeviceptr to, type value, size_t count,    \
	           CUstream handle)                                                                \
	{                                                                                          \
		return set(to, value, count, sizeof(type), handle);                                \
	}

COPIES(cuMemcpy, cuMemcpyAsync, 0)
COPIES(cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2, TO_DEVICE)
COPIES(cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2, FROM_DEVICE)
COPIES(cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2, TO_DEVICE | FROM_DEVICE)
FILLS(cuMemsetD8_v2, cuMemsetD8Async, uint8_t)
FILLS(cuMemsetD16_v2, cuMemsetD16Async, uint16_t)
FILLS(cuMemsetD32_v2, cuMemsetD32Async, uint32_t)

STREAM_API(cuStreamWriteValue32_v2, (handle, to, value, flags), CUstream handle, CUdeviceptr to,
           uint32_t value, unsigned flags UNUSED)
{
	return set(to, value, 1, sizeof(value), handle);
}
