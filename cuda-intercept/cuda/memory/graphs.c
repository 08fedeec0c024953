/*
 * Graphs with allocation nodes, or with kernels that need a large stack, take their
 * memory when they are uploaded or launched. Until the program has made one,
 * launches come nowhere near this file.
 */
#include "common/table.h"
#include "cuda/driver/devices.h"
#include "cuda/memory/footprint.h"
#include "cuda/memory/growth.h"
#include "cuda/memory/refusal.h"
#include "cuda/memory/stack.h"

#include <stdlib.h>

typedef CUresult (*graph_call)(CUgraphExec, CUstream);

/* One growth for each GPU that a graph allocates on. */
struct graph_growth {
	struct growth each[PAGE_MAX_GPUS];
	unsigned count;
	bool covered;
};

static struct {
	pthread_mutex_t mutex;                        /* guards the rest */
	struct table footprints;                      /* by executable graph, if it needs memory */
	struct pool_account *accounts[PAGE_MAX_GPUS]; /* of what each device keeps for graphs */
} graphs;

ZERO_AFTER_FORK(graphs)

static struct pool_account *graph_account(unsigned gpu)
{
	pthread_mutex_lock(&graphs.mutex);
	if (!graphs.accounts[gpu])
		graphs.accounts[gpu] = pool_account_new(NULL, gpu, false);
	struct pool_account *account = graphs.accounts[gpu];
	pthread_mutex_unlock(&graphs.mutex);

	return account;
}

static void graph_growth_end(struct graph_growth *memory)
{
	while (memory->count)
		growth_end(&memory->each[--memory->count]);
}

/* If it succeeds, graph_growth_end must follow. A refusal is reported. */
static CUresult graph_growth_begin(struct graph_growth *memory, const struct footprint *need)
{
	struct pool_account *accounts[PAGE_MAX_GPUS];

	for (unsigned gpu = 0; gpu < PAGE_MAX_GPUS; gpu++)
		accounts[gpu] = need->peak[gpu] ? graph_account(gpu) : NULL;
	memory->count = 0;
	memory->covered = true;
	for (unsigned gpu = 0; gpu < PAGE_MAX_GPUS; gpu++) {
		struct growth *growth = &memory->each[memory->count];

		if (!need->peak[gpu])
			continue;
		if (!accounts[gpu] || growth_begin(growth, accounts[gpu], need->peak[gpu],
		                                   need->sum[gpu]) != CUDA_SUCCESS) {
			graph_growth_end(memory);
			return refuse(gpu, need->peak[gpu], "a graph");
		}
		memory->covered &= growth->covered;
		memory->count++;
	}
	return CUDA_SUCCESS;
}

/* Charges what the driver took. What does not fit is given back, unless it is in use. */
static CUresult graph_growth_check(struct graph_growth *memory, const struct footprint *need,
                                   bool may_refuse)
{
	CUresult result = CUDA_SUCCESS;

	for (struct growth *growth = memory->each; growth < memory->each + memory->count;
	     growth++) {
		if (growth_fits(growth))
			continue;
		growth_undo(growth);
		if (may_refuse && result == CUDA_SUCCESS)
			result =
			    refuse(growth->charge.gpu, need->peak[growth->charge.gpu], "a graph");
	}
	return result;
}

CUresult cuDeviceGraphMemTrim(CUdevice device)
{
	CUresult result = driver.cuDeviceGraphMemTrim(device);
	unsigned gpu;

	if (result == CUDA_SUCCESS && device_find(device, &gpu) == CUDA_SUCCESS &&
	    graph_account(gpu))
		pool_account_refresh(graph_account(gpu));
	return result;
}

static bool find_footprint(CUgraphExec exec, struct footprint *need)
{
	pthread_mutex_lock(&graphs.mutex);
	const struct footprint *known = table_get(&graphs.footprints, (uintptr_t)exec).pointer;

	if (known)
		*need = *known;
	pthread_mutex_unlock(&graphs.mutex);
	return known != NULL;
}

/* A launch cannot be taken back. If it may not fit, an upload finds out first. */
static CUresult run(graph_call upload, graph_call launch, CUgraphExec exec, CUstream stream)
{
	struct footprint need;
	struct stack_growth growth;
	struct graph_growth memory;

	if (!find_footprint(exec, &need))
		return (launch ? launch : upload)(exec, stream);

	CUresult result = stack_begin(&growth, need.stack, stream);

	if (result != CUDA_SUCCESS)
		return result;
	result = graph_growth_begin(&memory, &need);
	if (result != CUDA_SUCCESS)
		return stack_end(&growth, false, result);
	if (!launch || !memory.covered) {
		result = upload(exec, stream);
		if (result == CUDA_SUCCESS)
			result = graph_growth_check(&memory, &need, true);
	}
	if (launch && result == CUDA_SUCCESS) {
		result = launch(exec, stream);
		graph_growth_check(&memory, &need, false);
	}
	graph_growth_end(&memory);
	return stack_end(&growth, launch != NULL, result);
}

static CUresult launch(CUgraphExec exec, CUstream stream)
{
	return run(driver.cuGraphUpload, driver.cuGraphLaunch, exec, stream);
}

static CUresult launch_ptsz(CUgraphExec exec, CUstream stream)
{
	return run(driver.cuGraphUpload_ptsz, driver.cuGraphLaunch_ptsz, exec, per_thread(stream));
}

HOOK(cuGraphUpload, run(real, NULL, exec, stream), CUgraphExec exec, CUstream stream)
HOOK(cuGraphUpload_ptsz, run(real, NULL, exec, per_thread(stream)), CUgraphExec exec,
     CUstream stream)

/* Replaces what is known under the handle, which a context's end may have left behind. */
static bool remember(CUgraphExec exec, const struct footprint *need)
{
	struct footprint *copy = need->any ? malloc(sizeof(*copy)) : NULL;

	if (need->any && !copy)
		return false;
	pthread_mutex_lock(&graphs.mutex);
	free(table_take(&graphs.footprints, (uintptr_t)exec).pointer);
	if (copy) {
		*copy = *need;
		table_keep(&graphs.footprints, (uintptr_t)exec, copy);
		STORE(launch_routes.cuGraphLaunch, launch);
		STORE(launch_routes.cuGraphLaunch_ptsz, launch_ptsz);
	}
	pthread_mutex_unlock(&graphs.mutex);
	return true;
}

/* A call that makes or changes an executable graph. The driver may grow the stack for it at once.
 */
struct build {
	struct footprint need;
	struct stack_growth growth;
};

/* If it succeeds, one of the next two must follow. */
static CUresult begin(struct build *build, CUgraph graph)
{
	CUresult result = footprint_of(graph, &build->need);

	return result == CUDA_SUCCESS ? stack_begin(&build->growth, build->need.stack, NULL)
	                              : result;
}

static CUresult made(struct build *build, const CUgraphExec *out, CUresult result)
{
	if (stack_end(&build->growth, false, result) != CUDA_SUCCESS ||
	    remember(*out, &build->need))
		return result;
	driver.cuGraphExecDestroy(*out);
	return CUDA_ERROR_OUT_OF_MEMORY;
}

/* An update can bring in other kernels, but no other allocation nodes. */
static CUresult updated(struct build *build, CUgraphExec exec, CUresult result)
{
	struct footprint need = {.any = true};

	if (stack_end(&build->growth, false, result) != CUDA_SUCCESS || !build->need.stack ||
	    (find_footprint(exec, &need) && need.stack >= build->need.stack))
		return result;
	need.stack = build->need.stack;
	return remember(exec, &need) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult begin_with_kernel(struct build *build, const CUDA_KERNEL_NODE_PARAMS *params)
{
	build->need.stack = params ? footprint_of_kernel(params) : 0;
	return stack_begin(&build->growth, build->need.stack, NULL);
}

static CUresult begin_with_node(struct build *build, const CUgraphNodeParams *params)
{
	if (params && params->type == CU_GRAPH_NODE_TYPE_GRAPH)
		return begin(build, params->graph.graph);
	return begin_with_kernel(
	    build, params && params->type == CU_GRAPH_NODE_TYPE_KERNEL ? &params->kernel : NULL);
}

/* NOLINTBEGIN(bugprone-macro-parentheses): arguments brings its own. */
#define BUILD(name, beginning, ending, arguments, ...)                                             \
	CUresult name(__VA_ARGS__)                                                                 \
	{                                                                                          \
		struct build build;                                                                \
		CUresult result = beginning;                                                       \
		return result == CUDA_SUCCESS ? ending(&build, exec, driver.name arguments)        \
		                              : result;                                            \
	}
/* NOLINTEND(bugprone-macro-parentheses) */

BUILD(cuGraphInstantiate, begin(&build, graph), made, (exec, graph, culprit, log, log_size),
      CUgraphExec *exec, CUgraph graph, CUgraphNode *culprit, char *log, size_t log_size)
BUILD(cuGraphInstantiate_v2, begin(&build, graph), made, (exec, graph, culprit, log, log_size),
      CUgraphExec *exec, CUgraph graph, CUgraphNode *culprit, char *log, size_t log_size)
BUILD(cuGraphInstantiateWithFlags, begin(&build, graph), made, (exec, graph, flags),
      CUgraphExec *exec, CUgraph graph, unsigned long long flags)
BUILD(cuGraphExecUpdate, begin(&build, graph), updated, (exec, graph, culprit, outcome),
      CUgraphExec exec, CUgraph graph, CUgraphNode *culprit, CUgraphExecUpdateResult *outcome)
BUILD(cuGraphExecUpdate_v2, begin(&build, graph), updated, (exec, graph, outcome), CUgraphExec exec,
      CUgraph graph, CUgraphExecUpdateResultInfo *outcome)
BUILD(cuGraphExecChildGraphNodeSetParams, begin(&build, graph), updated, (exec, node, graph),
      CUgraphExec exec, CUgraphNode node, CUgraph graph)
BUILD(cuGraphExecNodeSetParams, begin_with_node(&build, params), updated, (exec, node, params),
      CUgraphExec exec, CUgraphNode node, CUgraphNodeParams *params)
BUILD(cuGraphExecKernelNodeSetParams_v2, begin_with_kernel(&build, params), updated,
      (exec, node, params), CUgraphExec exec, CUgraphNode node,
      const CUDA_KERNEL_NODE_PARAMS *params)
BUILD(cuGraphExecKernelNodeSetParams,
      begin_with_kernel(&build, params ? &(CUDA_KERNEL_NODE_PARAMS){.func = params->func} : NULL),
      updated, (exec, node, params), CUgraphExec exec, CUgraphNode node,
      const CUDA_KERNEL_NODE_PARAMS_v1 *params)

/* These forms can upload the graph as well. */
static CUresult instantiate(CUresult (*real)(CUgraphExec *, CUgraph,
                                             CUDA_GRAPH_INSTANTIATE_PARAMS *),
                            CUgraphExec *out, CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS *params)
{
	struct build build;
	struct graph_growth memory = {.count = 0};
	CUresult result = begin(&build, graph);

	if (result != CUDA_SUCCESS)
		return result;
	if (params && params->flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD)
		result = graph_growth_begin(&memory, &build.need);
	if (result == CUDA_SUCCESS)
		result = real(out, graph, params);
	if (result == CUDA_SUCCESS &&
	    (result = graph_growth_check(&memory, &build.need, true)) != CUDA_SUCCESS)
		driver.cuGraphExecDestroy(*out);
	graph_growth_end(&memory);
	return made(&build, out, result);
}

HOOK(cuGraphInstantiateWithParams, instantiate(real, out, graph, params), CUgraphExec *out,
     CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS *params)
HOOK(cuGraphInstantiateWithParams_ptsz, instantiate(real, out, graph, params), CUgraphExec *out,
     CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS *params)

CUresult cuGraphExecDestroy(CUgraphExec exec)
{
	remember(exec, &(struct footprint){.any = false});
	return driver.cuGraphExecDestroy(exec);
}
