/* Building graphs and looking into them. */
#include "work.h"

static bool names_memory(const struct work *work)
{
	return work->type == NODE_MEM_ALLOC || work->type == NODE_MEM_FREE;
}

struct graph *graph_new(enum kind kind)
{
	struct graph *graph = object_new(kind, sizeof(*graph), NULL);

	TAILQ_INIT(&graph->nodes);
	return graph;
}

/* NOLINTBEGIN(misc-no-recursion): graphs nest. */

/* The node gets its own copy of a child graph. An executable graph takes in the child's nodes. */
struct graph_node *graph_add(struct graph *graph, const struct work *work)
{
	if (work->type == NODE_GRAPH && object_is(graph, KIND_EXEC)) {
		for (struct graph_node *inner = TAILQ_FIRST(&work->child->nodes); inner;
		     inner = TAILQ_NEXT(inner, link))
			graph_add(graph, &inner->work);
		return NULL;
	}

	struct graph_node *added = object_new(KIND_NODE, sizeof(*added), NULL);

	added->work = *work;
	if (work->type == NODE_GRAPH) {
		added->work.child = graph_copy(work->child, KIND_GRAPH);
		graph->has_memory |= work->child->has_memory;
	} else if (names_memory(work)) {
		work->memory->refs++;
		graph->has_memory = true;
	}
	TAILQ_INSERT_TAIL(&graph->nodes, added, link);
	graph->count++;
	return added;
}

struct graph *graph_copy(struct graph *graph, enum kind kind)
{
	struct graph *copy = graph_new(kind);

	for (struct graph_node *original = TAILQ_FIRST(&graph->nodes); original;
	     original = TAILQ_NEXT(original, link)) {
		struct graph_node *added = graph_add(copy, &original->work);

		if (added)
			added->original = original;
	}
	return copy;
}

void graph_clear(struct graph *graph)
{
	for (struct graph_node *each = TAILQ_FIRST(&graph->nodes); each;
	     each = TAILQ_NEXT(each, link)) {
		if (each->work.type == NODE_GRAPH && object_is(each->work.child, KIND_GRAPH))
			graph_free(each->work.child);
		if (names_memory(&each->work))
			graph_memory_forget(each->work.memory);
		object_free(each);
	}
	TAILQ_INIT(&graph->nodes);
	graph->count = 0;
}

void graph_free(struct graph *graph)
{
	graph_clear(graph);
	if (graph->other)
		graph->other->other = NULL;
	object_free(graph);
}

/* NOLINTEND(misc-no-recursion) */

#define ENTER_GRAPH(valid)                                                                         \
	ENTER();                                                                                   \
	REQUIRE(object_is(graph, KIND_GRAPH) && (valid), INVALID_VALUE)

API cuGraphCreate(CUgraph *out, unsigned flags)
{
	ENTER();
	REQUIRE(out && !flags, INVALID_VALUE);
	*out = graph_new(KIND_GRAPH);
	return CUDA_SUCCESS;
}

API cuGraphDestroy(CUgraph graph)
{
	ENTER_GRAPH(true);
	graph_free(graph);
	return CUDA_SUCCESS;
}

API cuGraphClone(CUgraph *out, CUgraph graph)
{
	ENTER_GRAPH(out);
	REQUIRE(!graph->has_memory, NOT_SUPPORTED);
	*out = graph_copy(graph, KIND_GRAPH);
	return CUDA_SUCCESS;
}

static CUresult describe(const CUgraphNodeParams *params, struct work *work)
{
	const CUDA_KERNEL_NODE_PARAMS *kernel = &params->kernel;
	struct device *device;

	work->type = params->type;
	switch (params->type) {
	case NODE_KERNEL:
		return kernel_work(kernel->function ? kernel->function : kernel->kernel,
		                   kernel->params, kernel->extra, work);
	case NODE_GRAPH:
		work->child = params->child.graph;
		REQUIRE(object_is(work->child, KIND_GRAPH), INVALID_VALUE);
		return work->child->has_memory && !params->child.moved ? CUDA_ERROR_NOT_SUPPORTED
		                                                       : CUDA_SUCCESS;
	case NODE_EMPTY:
		return CUDA_SUCCESS;
	case NODE_EVENT_RECORD:
	case NODE_WAIT_EVENT:
		work->event = params->event;
		return object_is(work->event, KIND_EVENT) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
	case NODE_MEM_ALLOC:
		TRY(location_device(&params->alloc.props.location, &device));
		REQUIRE(device && params->alloc.size &&
		            params->alloc.props.type == ALLOCATION_PINNED,
		        INVALID_VALUE);
		return graph_memory_new(device, params->alloc.size, &work->memory);
	case NODE_MEM_FREE:
		work->memory = allocation_at(params->free);
		REQUIRE(work->memory && work->memory->span->heap->kind == HEAP_GRAPH,
		        INVALID_VALUE);
		return CUDA_SUCCESS;
	default:
		return CUDA_ERROR_NOT_SUPPORTED;
	}
}

#define PLACE CUgraphNode *out, CUgraph graph, const CUgraphNode *after, size_t count

API cuGraphAddNode(PLACE, CUgraphNodeParams *params)
{
	struct work work;

	ENTER_GRAPH(out && params && (after || !count));
	for (size_t i = 0; i < count; i++)
		REQUIRE(object_is(after[i], KIND_NODE), INVALID_VALUE);
	TRY(describe(params, &work));
	REQUIRE(work.type != NODE_GRAPH || work.child != graph, INVALID_VALUE);
	*out = graph_add(graph, &work);
	if (params->type == NODE_MEM_ALLOC) {
		params->alloc.address = work.memory->address;
		graph_memory_forget(work.memory);
	}
	return CUDA_SUCCESS;
}

SAME_AS(cuGraphAddNode, cuGraphAddNode_v2, (out, graph, after, count, params), CUgraphNode *out,
        CUgraph graph, const CUgraphNode *after, const void *edges UNUSED, size_t count,
        CUgraphNodeParams *params)

#define ADD(...) (out, graph, after, count, &(CUgraphNodeParams){__VA_ARGS__})

SAME_AS(cuGraphAddNode, cuGraphAddEmptyNode, ADD(.type = NODE_EMPTY), PLACE)
SAME_AS(cuGraphAddNode, cuGraphAddChildGraphNode, ADD(NODE_GRAPH, .child.graph = child), PLACE,
        CUgraph child)
SAME_AS(cuGraphAddNode, cuGraphAddMemFreeNode, ADD(NODE_MEM_FREE, .free = address), PLACE,
        CUdeviceptr address)
SAME_AS(cuGraphAddNode, cuGraphAddEventRecordNode, ADD(NODE_EVENT_RECORD, .event = event), PLACE,
        CUevent event)
SAME_AS(cuGraphAddNode, cuGraphAddEventWaitNode, ADD(NODE_WAIT_EVENT, .event = event), PLACE,
        CUevent event)

static CUresult add_kernel(PLACE, const CUDA_KERNEL_NODE_PARAMS *kernel, size_t size)
{
	CUgraphNodeParams params = {.type = NODE_KERNEL};

	REQUIRE(kernel, INVALID_VALUE);
	memcpy(&params.kernel, kernel, size);
	return cuGraphAddNode(out, graph, after, count, &params);
}

SAME_AS(add_kernel, cuGraphAddKernelNode,
        (out, graph, after, count, kernel, offsetof(CUDA_KERNEL_NODE_PARAMS, kernel)), PLACE,
        const CUDA_KERNEL_NODE_PARAMS *kernel)
SAME_AS(add_kernel, cuGraphAddKernelNode_v2, (out, graph, after, count, kernel, sizeof(*kernel)),
        PLACE, const CUDA_KERNEL_NODE_PARAMS *kernel)

API cuGraphAddMemAllocNode(PLACE, CUDA_MEM_ALLOC_NODE_PARAMS *alloc)
{
	REQUIRE(alloc, INVALID_VALUE);

	CUgraphNodeParams params = {NODE_MEM_ALLOC, .alloc = *alloc};

	TRY(cuGraphAddNode(out, graph, after, count, &params));
	alloc->address = params.alloc.address;
	return CUDA_SUCCESS;
}

API cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count)
{
	ENTER_GRAPH(count);

	struct graph_node *next = TAILQ_FIRST(&graph->nodes);

	for (size_t i = 0; nodes && i < *count; i++) {
		nodes[i] = next;
		next = next ? TAILQ_NEXT(next, link) : NULL;
	}
	if (!nodes || graph->count < *count)
		*count = graph->count;
	return CUDA_SUCCESS;
}

#define ENTER_NODE(valid)                                                                          \
	ENTER();                                                                                   \
	REQUIRE(object_is(handle, KIND_NODE) && out && (valid), INVALID_VALUE)

API cuGraphNodeGetType(CUgraphNode handle, enum node_type *out)
{
	ENTER_NODE(true);
	*out = handle->work.type;
	return CUDA_SUCCESS;
}

API cuGraphChildGraphNodeGetGraph(CUgraphNode handle, CUgraph *out)
{
	ENTER_NODE(handle->work.type == NODE_GRAPH);
	*out = handle->work.child;
	return CUDA_SUCCESS;
}

static CUresult get_kernel(CUgraphNode handle, CUDA_KERNEL_NODE_PARAMS *out, size_t size)
{
	ENTER_NODE(handle->work.type == NODE_KERNEL);

	CUDA_KERNEL_NODE_PARAMS params = {.grid = {1, 1, 1}, .block = {1, 1, 1}};
	struct function *function = handle->work.kernel.function;

	*(function->is_kernel ? &params.kernel : &params.function) = function;
	memcpy(out, &params, size);
	return CUDA_SUCCESS;
}

SAME_AS(get_kernel, cuGraphKernelNodeGetParams,
        (handle, out, offsetof(CUDA_KERNEL_NODE_PARAMS, kernel)), CUgraphNode handle,
        CUDA_KERNEL_NODE_PARAMS *out)
SAME_AS(get_kernel, cuGraphKernelNodeGetParams_v2, (handle, out, sizeof(*out)), CUgraphNode handle,
        CUDA_KERNEL_NODE_PARAMS *out)

API cuGraphMemAllocNodeGetParams(CUgraphNode handle, CUDA_MEM_ALLOC_NODE_PARAMS *out)
{
	ENTER_NODE(handle->work.type == NODE_MEM_ALLOC);

	const struct allocation *memory = handle->work.memory;
	CUmemLocation location = {LOCATION_DEVICE, (int)(memory->span->heap->device - devices)};

	*out = (CUDA_MEM_ALLOC_NODE_PARAMS){.props = {ALLOCATION_PINNED, .location = location},
	                                    .size = memory->size,
	                                    .address = memory->address};
	return CUDA_SUCCESS;
}

API cuGraphMemFreeNodeGetParams(CUgraphNode handle, CUdeviceptr *out)
{
	ENTER_NODE(handle->work.type == NODE_MEM_FREE);
	*out = handle->work.memory->address;
	return CUDA_SUCCESS;
}
