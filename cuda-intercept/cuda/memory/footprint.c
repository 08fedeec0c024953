/*
 * Nodes whose lives do not overlap can share memory. The driver lists nodes as they
 * were added, which is one order that they may run in, so the peak in that order is
 * the least that the graph can need.
 */
#include "cuda/memory/footprint.h"

#include "common/table.h"
#include "cuda/driver/devices.h"
#include "cuda/memory/stack.h"

#include <stdlib.h>

struct walk {
	struct footprint *footprint;
	struct table live; /* addresses to bytes * PAGE_MAX_GPUS + gpu */
	uint64_t live_bytes[PAGE_MAX_GPUS];
};

static CUresult visit_allocation(struct walk *walk, CUgraphNode node)
{
	struct footprint *footprint = walk->footprint;
	CUDA_MEM_ALLOC_NODE_PARAMS params;
	CUresult result = driver.cuGraphMemAllocNodeGetParams(node, &params);
	unsigned gpu;

	if (result != CUDA_SUCCESS || location_is_host(params.poolProps.location))
		return result;
	result = location_admit(params.poolProps.location, &gpu);
	if (result != CUDA_SUCCESS || !params.bytesize)
		return result;
	table_put(&walk->live, params.dptr, (union value){params.bytesize * PAGE_MAX_GPUS + gpu});
	walk->live_bytes[gpu] += params.bytesize;
	footprint->peak[gpu] = most(footprint->peak[gpu], walk->live_bytes[gpu]);
	footprint->sum[gpu] = plus(footprint->sum[gpu], round_up(params.bytesize, BLOCK));
	footprint->any = true;
	return CUDA_SUCCESS;
}

static void visit_free(struct walk *walk, CUgraphNode node)
{
	CUdeviceptr address = 0;

	driver.cuGraphMemFreeNodeGetParams(node, &address);

	uint64_t word = table_take(&walk->live, address).word;

	walk->live_bytes[word % PAGE_MAX_GPUS] -= word / PAGE_MAX_GPUS;
}

uint64_t footprint_of_kernel(const CUDA_KERNEL_NODE_PARAMS *params)
{
	return stack_need(params->func ? params->func : (CUfunction)params->kern, NULL);
}

static void visit_kernel(struct walk *walk, CUgraphNode node)
{
	CUDA_KERNEL_NODE_PARAMS params = {0};
	CUDA_KERNEL_NODE_PARAMS_v1 old;

	if (driver.cuGraphKernelNodeGetParams_v2(node, &params) == CUDA_ERROR_NOT_SUPPORTED &&
	    driver.cuGraphKernelNodeGetParams(node, &old) == CUDA_SUCCESS)
		params.func = old.func;

	uint64_t need = footprint_of_kernel(&params);

	if (need > walk->footprint->stack) {
		walk->footprint->stack = need;
		walk->footprint->any = true;
	}
}

/* NOLINTNEXTLINE(misc-no-recursion): it goes only as deep as the program nests its graphs. */
static CUresult visit_graph(struct walk *walk, CUgraph graph)
{
	size_t count = 0;

	/* The driver will tell the program what is wrong with a graph that it cannot list. */
	if (driver.cuGraphGetNodes(graph, NULL, &count) != CUDA_SUCCESS || !count)
		return CUDA_SUCCESS;

	CUgraphNode *nodes = calloc(count, sizeof(CUgraphNode));
	CUresult result =
	    nodes ? driver.cuGraphGetNodes(graph, nodes, &count) : CUDA_ERROR_OUT_OF_MEMORY;

	for (size_t i = 0; result == CUDA_SUCCESS && i < count; i++) {
		CUgraphNodeType type;
		CUgraph child;

		if (driver.cuGraphNodeGetType(nodes[i], &type) != CUDA_SUCCESS)
			continue;
		if (type == CU_GRAPH_NODE_TYPE_KERNEL)
			visit_kernel(walk, nodes[i]);
		else if (type == CU_GRAPH_NODE_TYPE_MEM_ALLOC)
			result = visit_allocation(walk, nodes[i]);
		else if (type == CU_GRAPH_NODE_TYPE_MEM_FREE)
			visit_free(walk, nodes[i]);
		else if (type == CU_GRAPH_NODE_TYPE_GRAPH &&
		         driver.cuGraphChildGraphNodeGetGraph(nodes[i], &child) == CUDA_SUCCESS)
			result = visit_graph(walk, child);
	}
	free(nodes);
	return result;
}

CUresult footprint_of(CUgraph graph, struct footprint *footprint)
{
	struct walk walk = {.footprint = footprint};

	*footprint = (struct footprint){0};

	CUresult result = visit_graph(&walk, graph);

	free(walk.live.cells);
	return result;
}
