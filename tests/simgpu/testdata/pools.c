#include "scenario.h"

static const CUmemPoolProps on_card = {CU_MEM_ALLOCATION_TYPE_PINNED,
                                       .location = {CU_MEM_LOCATION_TYPE_DEVICE}};

static uint64_t reserved(CUmemoryPool pool)
{
	cuuint64_t bytes;

	OK(cuMemPoolGetAttribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &bytes));
	return bytes;
}

static uint64_t reserved_for_graphs(void)
{
	cuuint64_t bytes;

	OK(cuDeviceGetGraphMemAttribute(0, CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, &bytes));
	return bytes;
}

SCENARIO(a_pool_keeps_what_is_freed_down_to_its_threshold)
{
	CUdeviceptr address;
	CUmemoryPool pool;

	OK(cuDeviceGetDefaultMemPool(&pool, 0));
	OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &(cuuint64_t){64 * MIB}));
	OK(cuMemAllocAsync(&address, 100 * MIB, NULL));
	OK(cuMemFreeAsync(address, NULL));
	OK(cuMemPoolTrimTo(pool, 0));
	EQUAL(used(), 128 * MIB);
	OK(cuStreamSynchronize(NULL));
	EQUAL(used(), 64 * MIB);
	EQUAL(reserved(pool), 64 * MIB);
	OK(cuMemPoolTrimTo(pool, 0));
	EQUAL(used(), 0);
	FAILS(cuMemAllocAsync(&address, 16 * GIB, NULL), OUT_OF_MEMORY);
	FAILS(cuMemPoolDestroy(pool), INVALID_VALUE);
}

SCENARIO(a_destroyed_pool_lasts_until_its_last_allocation)
{
	CUmemoryPool pool, current;
	CUdeviceptr address;

	OK(cuMemPoolCreate(&pool, &on_card));
	OK(cuDeviceSetMemPool(0, pool));
	OK(cuMemAllocAsync(&address, MIB, NULL));
	EQUAL(reserved(pool), 32 * MIB);
	OK(cuMemPoolDestroy(pool));
	OK(cuDeviceGetMemPool(&current, 0));
	EQUAL(current == pool, false);
	EQUAL(used(), 32 * MIB);
	OK(cuMemFree(address));
	EQUAL(used(), 0);
}

SCENARIO(host_and_managed_pools_take_nothing_from_the_card)
{
	CUmemPoolProps props[] = {on_card, on_card};
	CUdeviceptr address;
	CUmemoryPool pool;

	props[0].location.type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
	props[1].allocType = CU_MEM_ALLOCATION_TYPE_MANAGED;
	for (int i = 0; i < 2; i++) {
		OK(cuMemPoolCreate(&pool, &props[i]));
		OK(cuMemAllocFromPoolAsync(&address, GIB, pool, NULL));
		EQUAL(reserved(pool), GIB);
		EQUAL(used(), 0);
	}
}

SCENARIO(a_graph_takes_its_peak_at_launch_and_keeps_it_until_trimmed)
{
	CUstream stream = new_stream(0);
	CUdeviceptr address;
	CUgraphExec exec;
	CUgraph graph;

	OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
	for (int i = 0; i < 3; i++) {
		OK(cuMemAllocAsync(&address, GIB, stream));
		OK(cuMemFreeAsync(address, stream));
	}
	OK(cuStreamEndCapture(stream, &graph));
	OK(cuGraphInstantiate(&exec, graph, 0));
	EQUAL(used(), 0);
	OK(cuGraphLaunch(exec, stream));
	OK(cuGraphLaunch(exec, stream));
	OK(cuGraphExecDestroy(exec));
	OK(cuGraphDestroy(graph));
	OK(cuCtxSynchronize());
	EQUAL(used(), GIB);
	EQUAL(reserved_for_graphs(), GIB);
	OK(cuDeviceGraphMemTrim(0));
	EQUAL(used(), 0);
}

SCENARIO(what_a_graph_leaves_allocated_outlives_it)
{
	CUgraphNodeParams params = {CU_GRAPH_NODE_TYPE_MEM_ALLOC,
	                            .alloc = {on_card, .bytesize = GIB}};
	CUDA_MEM_ALLOC_NODE_PARAMS found;
	CUgraphNode node;
	CUgraphExec exec;
	CUgraph graph;

	OK(cuGraphCreate(&graph, 0));
	OK(cuGraphAddNode(&node, graph, NULL, NULL, 0, &params));
	OK(cuGraphMemAllocNodeGetParams(node, &found));
	EQUAL(found.dptr, params.alloc.dptr);
	EQUAL(found.bytesize, GIB);
	OK(cuGraphInstantiate(&exec, graph, 0));
	OK(cuGraphLaunch(exec, NULL));
	FAILS(cuGraphLaunch(exec, NULL), INVALID_VALUE);
	OK(cuGraphExecDestroy(exec));
	OK(cuGraphInstantiate(&exec, graph, CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH));
	OK(cuGraphLaunch(exec, NULL));
	OK(cuGraphExecDestroy(exec));
	OK(cuGraphDestroy(graph));
	OK(cuDeviceGraphMemTrim(0));
	EQUAL(used(), GIB);
	OK(cuMemFree(found.dptr));
	OK(cuDeviceGraphMemTrim(0));
	EQUAL(used(), 0);
}
