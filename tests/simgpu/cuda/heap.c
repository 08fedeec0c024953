/*
 * Rounding. An allocation of over half a block takes whole blocks. Smaller ones share a block in
 * grains; a freed piece serves the next request of its size, and the block goes with its last one.
 */
#include "memory.h"

#define SMALL (BLOCK / 2)

LIST_HEAD(holes, allocation);

static CUresult add_span(struct heap *heap, uint64_t size, struct span **out)
{
	uint64_t blocks = round_up(size, BLOCK);

	if (heap->kind == HEAP_DEVICE)
		TRY(account_take(heap->device, blocks));

	struct span *span = span_new(size);

	if (!span && heap->kind == HEAP_DEVICE)
		account_give(heap->device, blocks);
	REQUIRE(span, OUT_OF_MEMORY);
	if (heap->kind == HEAP_MANAGED)
		account_add_managed(heap->device, blocks);
	span->heap = heap;
	/* The host writes to these without a call. */
	span->written =
	    (heap->kind == HEAP_MANAGED || heap->kind == HEAP_HOST ||
	     (heap->pool && (!heap->device || heap->pool->props.type == ALLOCATION_MANAGED))) &&
	    !node->instant;
	LIST_INSERT_HEAD(&heap->spans, span, link);
	*out = span;
	return CUDA_SUCCESS;
}

static void drop_span(struct span *span)
{
	struct heap *heap = span->heap;

	for (uint32_t i = 0; i < span->count; i++)
		if (!span->pieces[i]->live)
			LIST_REMOVE(span->pieces[i], hole);
	span->count = span->filled = span->live = 0;
	span->whole.live = false;
	if (heap->open == span)
		heap->open = NULL;
	if (heap->kind == HEAP_DEVICE)
		account_give(heap->device, span->size);
	if (heap->kind == HEAP_MANAGED)
		account_add_managed(heap->device, -span->size);
	LIST_REMOVE(span, link);
	span_free(span);
}

/* A block keeps its records for its next life. */
static struct allocation *cut_piece(struct span *block, uint32_t size)
{
	if (!block->piece_at)
		block->piece_at = host_alloc(BLOCK / GRAIN * sizeof(*block->piece_at));
	if (block->count == block->capacity) {
		uint32_t more = greater(block->capacity, 2);
		struct allocation *records = host_alloc(more * sizeof(*records));

		block->pieces = host_grow(block->pieces, block->capacity + more, sizeof(void *));
		for (uint32_t i = 0; i < more; i++)
			block->pieces[block->capacity++] = &records[i];
	}

	struct allocation *piece = block->pieces[block->count];

	*piece = (struct allocation){
	    .address = block->base + block->filled, .rounded = size, .span = block};
	block->piece_at[block->filled / GRAIN] = block->count++;
	block->filled += size;
	return piece;
}

static CUresult alloc_small(struct heap *heap, uint32_t size, struct allocation **out)
{
	if (!heap->holes)
		heap->holes = host_alloc((SMALL / GRAIN + 1) * sizeof(*heap->holes));
	*out = LIST_FIRST(&heap->holes[size / GRAIN]);
	if (*out) {
		LIST_REMOVE(*out, hole);
	} else {
		if (!heap->open || heap->open->filled + size > BLOCK)
			TRY(add_span(heap, BLOCK, &heap->open));
		*out = cut_piece(heap->open, size);
	}
	(*out)->span->live++;
	return CUDA_SUCCESS;
}

CUresult heap_alloc(struct heap *heap, uint64_t size, struct allocation **out)
{
	REQUIRE(size <= LARGEST, OUT_OF_MEMORY);
	if (size <= SMALL) {
		TRY(alloc_small(heap, round_up(size, GRAIN), out));
	} else {
		struct span *span;

		TRY(add_span(heap, size, &span));
		span->whole =
		    (struct allocation){.address = span->base, .rounded = span->size, .span = span};
		*out = &span->whole;
	}
	(*out)->size = size;
	(*out)->live = true;
	return CUDA_SUCCESS;
}

void heap_free(struct allocation *allocation)
{
	struct span *span = allocation->span;

	if (allocation == &span->whole || !--span->live) {
		drop_span(span);
		return;
	}
	allocation->live = false;
	LIST_INSERT_HEAD(&span->heap->holes[allocation->rounded / GRAIN], allocation, hole);
}

void heap_clear(struct heap *heap)
{
	while (!LIST_EMPTY(&heap->spans))
		drop_span(LIST_FIRST(&heap->spans));
	free(heap->holes);
	heap->holes = NULL;
}

struct allocation *allocation_at(CUdeviceptr address)
{
	struct span *span = span_find(address);

	if (!span)
		return NULL;

	uint32_t index = span->count ? span->piece_at[(address - span->base) / GRAIN] : 0;
	struct allocation *found = index < span->count ? span->pieces[index] : &span->whole;

	return found->live && found->address == address ? found : NULL;
}

struct allocation *allocation_around(CUdeviceptr address)
{
	struct span *span = span_find(address);

	if (!span)
		return NULL;

	struct allocation *found = &span->whole;

	for (uint32_t low = 0, high = span->count; low < high;) {
		uint32_t middle = (low + high) / 2;

		if (span->pieces[middle]->address <= address) {
			found = span->pieces[middle];
			low = middle + 1;
		} else {
			high = middle;
		}
	}
	return found->live && address - found->address < found->size ? found : NULL;
}
