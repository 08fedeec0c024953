/* Lending plain and pool memory to another process. Only the lender is charged. */
#include <sys/syscall.h>
#include <unistd.h>

#include "memory.h"

enum { PAGE = 4096, TICKET_MAGIC = 0x51307ca7 };

union ticket {
	CUipcMemHandle handle;
	struct {
		uint64_t magic, serial, backing, span_size, offset, size;
	};
};

static struct heap borrowed[MAX_CARDS];

/* Moves the span into the backing file, where others can map it. */
static CUresult share(struct span *span)
{
	static const char zeros[PAGE];
	uint64_t backing = backing_new(span->size);

	for (uint64_t at = 0; (span->written || !span->heap->device) && at < span->size;
	     at += PAGE) {
		const void *page = (const void *)(span->base + at);

		REQUIRE(memcmp(page, zeros, PAGE) == 0 ||
		            pwrite(backing_fd, page, PAGE, (off_t)(backing + at)) == PAGE,
		        OPERATING_SYSTEM);
	}
	TRY(backing_map(span->base, span->size, backing));
	span->backing = backing;
	return CUDA_SUCCESS;
}

static CUresult lend(CUipcMemHandle *out, CUdeviceptr address, enum heap_kind kind)
{
	ENTER();

	const struct allocation *allocation = allocation_around(address);

	REQUIRE(out && allocation && allocation->span->heap->kind == kind, INVALID_VALUE);

	struct span *span = allocation->span;
	union ticket ticket = {0};

	REQUIRE(kind != HEAP_POOL || span->heap->pool->props.handle_types, INVALID_VALUE);
	if (!span->backing)
		TRY(share(span));
	ticket.magic = TICKET_MAGIC;
	ticket.serial = process_serial;
	ticket.backing = span->backing;
	ticket.span_size = span->size;
	ticket.offset = allocation->address - span->base;
	ticket.size = allocation->size;
	*out = ticket.handle;
	memory_is_shared = true;
	return CUDA_SUCCESS;
}

SAME_AS(lend, cuIpcGetMemHandle, (out, address, HEAP_DEVICE), CUipcMemHandle *out,
        CUdeviceptr address)
SAME_AS(lend, cuMemPoolExportPointer, (out, address, HEAP_POOL), CUipcMemHandle *out,
        CUdeviceptr address)

static CUresult borrow(CUdeviceptr *out, union ticket ticket, struct device *device)
{
	struct heap *heap = &borrowed[device - devices];
	struct allocation *allocation = NULL;

	REQUIRE(out && ticket.magic == TICKET_MAGIC, INVALID_VALUE);
	heap->kind = HEAP_IMPORTED;
	heap->device = device;
	for (struct span *span = LIST_FIRST(&heap->spans); span; span = LIST_NEXT(span, link))
		if (span->backing == ticket.backing &&
		    span->whole.address - span->base == ticket.offset)
			allocation = &span->whole;
	if (!allocation) {
		TRY(heap_alloc(heap, ticket.span_size, &allocation));
		if (backing_map(allocation->address, ticket.span_size, ticket.backing)) {
			heap_free(allocation);
			return CUDA_ERROR_OPERATING_SYSTEM;
		}
		allocation->span->backing = ticket.backing;
		allocation->address += ticket.offset;
		allocation->size = ticket.size;
	}
	allocation->refs++;
	memory_is_shared = true;
	*out = allocation->address;
	return CUDA_SUCCESS;
}

API cuIpcOpenMemHandle_v2(CUdeviceptr *out, CUipcMemHandle handle, unsigned flags UNUSED)
{
	union ticket ticket = {handle};

	ENTER_CONTEXT();
	REQUIRE(ticket.serial != process_serial, INVALID_CONTEXT);
	return borrow(out, ticket, context->device);
}

SAME_AS(cuIpcOpenMemHandle_v2, cuIpcOpenMemHandle, (out, handle, flags), CUdeviceptr *out,
        CUipcMemHandle handle, unsigned flags)

API cuIpcCloseMemHandle(CUdeviceptr address)
{
	ENTER();

	struct allocation *allocation = allocation_at(address);

	REQUIRE(allocation && allocation->span->heap->kind == HEAP_IMPORTED, INVALID_VALUE);
	if (!--allocation->refs)
		heap_free(allocation);
	return CUDA_SUCCESS;
}

/* A pool's descriptor is a file that holds its properties. */
API cuMemPoolExportToShareableHandle(int *out, CUmemoryPool pool, int type, uint64_t flags)
{
	ENTER();
	REQUIRE(out && !flags && object_is(pool, KIND_POOL) && type == HANDLE_POSIX_FD &&
	            pool->props.handle_types & type,
	        INVALID_VALUE);
	*out = (int)syscall(SYS_memfd_create, "simgpu-pool", 1 /* MFD_CLOEXEC */);
	if (write(*out, &pool->props, sizeof(pool->props)) == sizeof(pool->props))
		return CUDA_SUCCESS;
	close(*out);
	return CUDA_ERROR_OPERATING_SYSTEM;
}

API cuMemPoolImportFromShareableHandle(CUmemoryPool *out, intptr_t fd, int type, uint64_t flags)
{
	CUmemPoolProps props;

	ENTER();
	REQUIRE(out && !flags && type == HANDLE_POSIX_FD &&
	            pread((int)fd, &props, sizeof(props), 0) == sizeof(props),
	        INVALID_VALUE);
	TRY(pool_new(&props, out));
	(*out)->imported = true;
	return CUDA_SUCCESS;
}

API cuMemPoolImportPointer(CUdeviceptr *out, CUmemoryPool pool, const CUipcMemHandle *handle)
{
	ENTER();
	REQUIRE(handle && object_is(pool, KIND_POOL) && pool->imported, INVALID_VALUE);
	return borrow(out, (union ticket){*handle},
	              pool->heap.device ? pool->heap.device : &devices[0]);
}
