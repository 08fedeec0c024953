/*
 * Nodes whose lives do not overlap are given the same addresses. So a graph needs
 * the union of its nodes' address ranges, which can be far less than their sum.
 */
#include "cuda/footprint.h"

#include "cuda/devices.h"

#include <stdlib.h>

struct span {
	CUdeviceptr start;
	CUdeviceptr end;
	unsigned gpu;
};

/* A graph's nodes, followed by those of the graphs inside it. */
struct nodes {
	CUgraphNode *all;
	size_t count;
};

static bool append_nodes(struct nodes *nodes, CUgraph graph)
{
	size_t count = 0;

	/* The driver will tell the program what is wrong with a graph that it cannot list. */
	if (driver.cuGraphGetNodes(graph, NULL, &count) != CUDA_SUCCESS || !count)
		return true;

	CUgraphNode *all = realloc(nodes->all, (nodes->count + count) * sizeof(CUgraphNode));

	if (!all)
		return false;
	nodes->all = all;
	if (driver.cuGraphGetNodes(graph, all + nodes->count, &count) == CUDA_SUCCESS)
		nodes->count += count;
	return true;
}

/* Leaves only the allocation nodes in the list. */
static bool list_allocations(struct nodes *nodes, CUgraph graph)
{
	bool listed = append_nodes(nodes, graph);
	size_t kept = 0;

	for (size_t i = 0; listed && i < nodes->count; i++) {
		CUgraphNodeType type;
		CUgraph child;

		if (driver.cuGraphNodeGetType(nodes->all[i], &type) != CUDA_SUCCESS)
			continue;
		if (type == CU_GRAPH_NODE_TYPE_MEM_ALLOC)
			nodes->all[kept++] = nodes->all[i];
		else if (type == CU_GRAPH_NODE_TYPE_GRAPH &&
		         driver.cuGraphChildGraphNodeGetGraph(nodes->all[i], &child) ==
		             CUDA_SUCCESS)
			listed = append_nodes(nodes, child);
	}
	nodes->count = kept;
	return listed;
}

/* A node of host memory leaves the span empty. */
static CUresult span_of(CUgraphNode node, struct span *span)
{
	CUDA_MEM_ALLOC_NODE_PARAMS params;
	CUresult result = driver.cuGraphMemAllocNodeGetParams(node, &params);

	if (result != CUDA_SUCCESS || params.poolProps.location.type != CU_MEM_LOCATION_TYPE_DEVICE)
		return result;
	span->start = params.dptr;
	span->end = plus(params.dptr, params.bytesize);
	return device_admit(params.poolProps.location.id, &span->gpu);
}

static int by_start(const void *a, const void *b)
{
	CUdeviceptr left = ((const struct span *)a)->start;
	CUdeviceptr right = ((const struct span *)b)->start;

	return (left > right) - (left < right);
}

static CUresult add_up(const struct nodes *nodes, struct footprint *footprint)
{
	struct span *spans = calloc(nodes->count, sizeof(*spans));
	CUresult result = spans ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
	CUdeviceptr counted = 0;

	for (size_t i = 0; result == CUDA_SUCCESS && i < nodes->count; i++)
		result = span_of(nodes->all[i], &spans[i]);
	if (result == CUDA_SUCCESS) {
		qsort(spans, nodes->count, sizeof(*spans), by_start);
		for (const struct span *span = spans; span < spans + nodes->count; span++) {
			if (span->end <= counted)
				continue;
			footprint->bytes[span->gpu] +=
			    least(span->end - counted, span->end - span->start);
			footprint->any = true;
			counted = span->end;
		}
	}
	free(spans);
	return result;
}

CUresult footprint_of(CUgraph graph, struct footprint *footprint)
{
	struct nodes nodes = {0};
	CUresult result = list_allocations(&nodes, graph) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;

	*footprint = (struct footprint){0};
	if (result == CUDA_SUCCESS && nodes.count)
		result = add_up(&nodes, footprint);
	free(nodes.all);
	return result;
}
