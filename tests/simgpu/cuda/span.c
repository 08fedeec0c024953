/* The address space: spans of a power of two blocks, found from any address in constant time. */
#include <fcntl.h>
#include <sys/mman.h>

#include "memory.h"

#define CHUNK (1024 * MIB)
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

enum { BLOCK_BITS = 21, LEAF_BITS = 14, ADDRESS_BITS = 48, ORDERS = 22 };

static struct span **leaves[1 << (ADDRESS_BITS - BLOCK_BITS - LEAF_BITS)];
static LIST_HEAD(, span) unused[ORDERS];
static CUdeviceptr uncut[ORDERS]; /* the rest of each order's newest chunk */

struct span *span_find(CUdeviceptr address)
{
	struct span **leaf =
	    address >> ADDRESS_BITS ? NULL : leaves[address >> (BLOCK_BITS + LEAF_BITS)];
	struct span *span = leaf ? leaf[(address >> BLOCK_BITS) % (1 << LEAF_BITS)] : NULL;

	return span && span->heap ? span : NULL;
}

static void enter(const struct span *span, struct span *value)
{
	for (uint64_t i = 0; i < (uint64_t)1 << span->order; i++) {
		uint64_t block = (span->base >> BLOCK_BITS) + i;
		struct span ***leaf = &leaves[block >> LEAF_BITS];

		if (!*leaf)
			*leaf = host_alloc(sizeof(void *) << LEAF_BITS);
		(*leaf)[block % (1 << LEAF_BITS)] = value;
	}
}

static CUdeviceptr map_chunks(uint64_t size)
{
	char *start = mmap(NULL, size + CHUNK, PROT_READ | PROT_WRITE, ANONYMOUS, -1, 0);

	if (start == MAP_FAILED)
		return 0;

	uint64_t skip = round_up((uintptr_t)start, CHUNK) - (uintptr_t)start;

	if (skip)
		munmap(start, skip);
	munmap(start + skip + size, CHUNK - skip);
	madvise(start + skip, size, MADV_DONTDUMP);
	return (uintptr_t)start + skip;
}

static struct span *cut(unsigned order)
{
	if (uncut[order] % CHUNK == 0)
		uncut[order] = map_chunks(greater(BLOCK << order, CHUNK));
	if (!uncut[order])
		return NULL;

	struct span *span = host_alloc(sizeof(*span));

	span->base = uncut[order];
	span->order = order;
	uncut[order] += BLOCK << order;
	enter(span, span);
	return span;
}

struct span *span_new(uint64_t size)
{
	unsigned order = size <= BLOCK ? 0 : 64 - BLOCK_BITS - __builtin_clzll(size - 1);
	struct span *span = LIST_FIRST(&unused[order]);

	if (span)
		LIST_REMOVE(span, link);
	else if (!(span = cut(order)))
		return NULL;
	span->size = round_up(size, BLOCK);
	return span;
}

void span_free(struct span *span)
{
	if (span->backing) {
		backing_unmap(span->base, span->size);
		if (span->heap->kind != HEAP_IMPORTED)
			backing_discard(span->backing, span->size);
	} else if (span->written) {
		madvise((void *)span->base, span->size, MADV_DONTNEED);
	}
	span->heap = NULL;
	span->backing = 0;
	span->written = false;
	if (BLOCK << span->order <= 4 * CHUNK || LIST_EMPTY(&unused[span->order])) {
		LIST_INSERT_HEAD(&unused[span->order], span, link);
		return;
	}
	/* A sanitizer leaves a program too few addresses to keep many of the largest. */
	enter(span, NULL);
	munmap((void *)span->base, BLOCK << span->order);
	free(span);
}

uint64_t backing_new(uint64_t size)
{
	static uint64_t next = BLOCK; /* so that no offset is 0 */

	if (next + size > (uint64_t)1 << BACKING_SHIFT)
		next = BLOCK;
	next += size;
	return (process_serial << BACKING_SHIFT) % ((uint64_t)1 << 62) + next - size;
}

void backing_discard(uint64_t offset, uint64_t size)
{
	fallocate(backing_fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset,
	          (off_t)size);
}

CUresult backing_map(CUdeviceptr address, uint64_t size, uint64_t offset)
{
	REQUIRE(mmap((void *)address, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
	             backing_fd, (off_t)offset) != MAP_FAILED,
	        OPERATING_SYSTEM);
	madvise((void *)address, size, MADV_DONTDUMP);
	return CUDA_SUCCESS;
}

void backing_unmap(CUdeviceptr address, uint64_t size)
{
	if (mmap((void *)address, size, PROT_READ | PROT_WRITE, ANONYMOUS | MAP_FIXED, -1, 0) ==
	    MAP_FAILED)
		abort();
	madvise((void *)address, size, MADV_DONTDUMP);
}
