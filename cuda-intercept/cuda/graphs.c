/*
 * Graphs with allocation nodes take their memory when they are uploaded or
 * launched. Until the program has made one, launches come nowhere near this file.
 */
#include "cuda/graph_memory.h"
#include "cuda/launch.h"
#include "cuda/table.h"

#include <stdlib.h>
#include <string.h>

typedef CUresult (*graph_call)(CUgraphExec, CUstream);

static struct {
	pthread_mutex_t mutex;   /* guards the rest */
	struct table footprints; /* by executable graph, if it allocates */
} graphs;

AFTER_FORK(forget_graphs)
{
	memset(&graphs, 0, sizeof(graphs));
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
	struct draws draws;

	if (!find_footprint(exec, &need))
		return (launch ? launch : upload)(exec, stream);

	CUresult result = draws_begin(&draws, &need);

	if (result != CUDA_SUCCESS)
		return result;
	if (!launch || !draws.covered) {
		result = upload(exec, stream);
		if (result == CUDA_SUCCESS)
			result = draws_check(&draws, &need, true);
	}
	if (launch && result == CUDA_SUCCESS) {
		result = launch(exec, stream);
		draws_check(&draws, &need, false);
	}
	draws_end(&draws);
	return result;
}

static CUresult launch(CUgraphExec exec, CUstream stream)
{
	return run(driver.cuGraphUpload, driver.cuGraphLaunch, exec, stream);
}

static CUresult launch_ptsz(CUgraphExec exec, CUstream stream)
{
	return run(driver.cuGraphUpload_ptsz, driver.cuGraphLaunch_ptsz, exec, stream);
}

CUresult cuGraphUpload(CUgraphExec exec, CUstream stream)
{
	return run(driver.cuGraphUpload, NULL, exec, stream);
}

CUresult cuGraphUpload_ptsz(CUgraphExec exec, CUstream stream)
{
	return run(driver.cuGraphUpload_ptsz, NULL, exec, stream);
}

/* Replaces what is known under the handle, which a context's end may have left behind. */
static CUresult remember(CUresult result, const CUgraphExec *out, const struct footprint *need)
{
	if (result != CUDA_SUCCESS)
		return result;

	struct footprint *copy = need->any ? malloc(sizeof(*copy)) : NULL;

	if (need->any && !copy) {
		driver.cuGraphExecDestroy(*out);
		return CUDA_ERROR_OUT_OF_MEMORY;
	}
	pthread_mutex_lock(&graphs.mutex);
	free(table_take(&graphs.footprints, (uintptr_t)*out).pointer);
	if (copy) {
		*copy = *need;
		table_keep(&graphs.footprints, (uintptr_t)*out, copy);
		STORE(launch_routes.cuGraphLaunch, launch);
		STORE(launch_routes.cuGraphLaunch_ptsz, launch_ptsz);
	}
	pthread_mutex_unlock(&graphs.mutex);
	return result;
}

CUresult cuGraphInstantiate(CUgraphExec *out, CUgraph graph, CUgraphNode *culprit, char *log,
                            size_t log_size)
{
	struct footprint need;
	CUresult result = footprint_of(graph, &need);

	if (result != CUDA_SUCCESS)
		return result;
	return remember(driver.cuGraphInstantiate(out, graph, culprit, log, log_size), out, &need);
}

CUresult cuGraphInstantiate_v2(CUgraphExec *out, CUgraph graph, CUgraphNode *culprit, char *log,
                               size_t log_size)
{
	struct footprint need;
	CUresult result = footprint_of(graph, &need);

	if (result != CUDA_SUCCESS)
		return result;
	return remember(driver.cuGraphInstantiate_v2(out, graph, culprit, log, log_size), out,
	                &need);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *out, CUgraph graph, unsigned long long flags)
{
	struct footprint need;
	CUresult result = footprint_of(graph, &need);

	if (result != CUDA_SUCCESS)
		return result;
	return remember(driver.cuGraphInstantiateWithFlags(out, graph, flags), out, &need);
}

/* These forms can upload the graph as well. */
static CUresult instantiate(CUresult (*real)(CUgraphExec *, CUgraph,
                                             CUDA_GRAPH_INSTANTIATE_PARAMS *),
                            CUgraphExec *out, CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS *params)
{
	struct footprint need;
	struct draws draws = {.count = 0};
	CUresult result = footprint_of(graph, &need);

	if (result == CUDA_SUCCESS && params && params->flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD)
		result = draws_begin(&draws, &need);
	if (result != CUDA_SUCCESS)
		return result;
	result = real(out, graph, params);
	if (result == CUDA_SUCCESS && (result = draws_check(&draws, &need, true)) != CUDA_SUCCESS)
		driver.cuGraphExecDestroy(*out);
	draws_end(&draws);
	return remember(result, out, &need);
}

CUresult cuGraphInstantiateWithParams(CUgraphExec *out, CUgraph graph,
                                      CUDA_GRAPH_INSTANTIATE_PARAMS *params)
{
	return instantiate(driver.cuGraphInstantiateWithParams, out, graph, params);
}

CUresult cuGraphInstantiateWithParams_ptsz(CUgraphExec *out, CUgraph graph,
                                           CUDA_GRAPH_INSTANTIATE_PARAMS *params)
{
	return instantiate(driver.cuGraphInstantiateWithParams_ptsz, out, graph, params);
}

CUresult cuGraphExecDestroy(CUgraphExec exec)
{
	pthread_mutex_lock(&graphs.mutex);
	free(table_take(&graphs.footprints, (uintptr_t)exec).pointer);
	pthread_mutex_unlock(&graphs.mutex);
	return driver.cuGraphExecDestroy(exec);
}
