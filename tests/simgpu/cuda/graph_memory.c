/*
 * The memory of allocation nodes. An address is fixed when the node is made, and memory is put
 * behind it at launch, from one reserve for each device that only a trim makes smaller.
 */
#include "memory.h"

static struct heap heaps[MAX_CARDS];

/* The caller holds one reference. */
CUresult graph_memory_new(struct device *device, uint64_t size, struct allocation **out)
{
	struct heap *heap = &heaps[device - devices];

	heap->kind = HEAP_GRAPH;
	heap->device = device;
	TRY(heap_alloc(heap, size, out));
	(*out)->refs = 1;
	return CUDA_SUCCESS;
}

void graph_memory_forget(struct allocation *allocation)
{
	if (!--allocation->refs)
		heap_free(allocation);
}

/* Memory that a graph leaves allocated outlives the graph. */
void graph_memory_map(struct allocation *allocation)
{
	struct reserve *memory = &allocation->span->heap->device->graph_memory;

	if (allocation->mapped)
		return;
	allocation->mapped = true;
	allocation->refs++;
	memory->used += allocation->rounded;
	memory->used_high = greater(memory->used_high, memory->used);
}

void graph_memory_unmap(struct allocation *allocation)
{
	if (!allocation->mapped)
		return;
	allocation->mapped = false;
	allocation->span->heap->device->graph_memory.used -= allocation->rounded;
	graph_memory_forget(allocation);
}

#define ENTER_GRAPH_MEMORY(ordinal)                                                                \
	struct device *device;                                                                     \
	ENTER();                                                                                   \
	TRY(device_get(ordinal, &device));                                                         \
	struct reserve *memory = &device->graph_memory

API cuDeviceGraphMemTrim(CUdevice ordinal)
{
	ENTER_GRAPH_MEMORY(ordinal);
	reserve_shrink(memory, device, false, 0);
	return CUDA_SUCCESS;
}

API cuDeviceGetGraphMemAttribute(CUdevice ordinal, unsigned attribute, uint64_t *out)
{
	ENTER_GRAPH_MEMORY(ordinal);
	REQUIRE(out && attribute <= GRAPH_RESERVED_HIGH, INVALID_VALUE);
	*out = (uint64_t[]){memory->used, memory->used_high, memory->reserved,
	                    memory->reserved_high}[attribute];
	return CUDA_SUCCESS;
}

API cuDeviceSetGraphMemAttribute(CUdevice ordinal, unsigned attribute, const uint64_t *value)
{
	ENTER_GRAPH_MEMORY(ordinal);
	REQUIRE(value && !*value, INVALID_VALUE);
	if (attribute == GRAPH_USED_HIGH)
		memory->used_high = memory->used;
	else if (attribute == GRAPH_RESERVED_HIGH)
		memory->reserved_high = memory->reserved;
	else
		return CUDA_ERROR_INVALID_VALUE;
	return CUDA_SUCCESS;
}
