/* Executable graphs. */
#include "work.h"

enum { UPDATE_SUCCESS, UPDATE_TOPOLOGY_CHANGED = 2 };

static const struct graph_node *first(const struct graph *exec)
{
	return TAILQ_FIRST(&exec->nodes);
}

static const struct graph_node *next(const struct graph_node *each)
{
	return TAILQ_NEXT(each, link);
}

API cuGraphInstantiateWithFlags(CUgraphExec *out, CUgraph graph, uint64_t flags)
{
	ENTER_CONTEXT();
	REQUIRE(out && object_is(graph, KIND_GRAPH), INVALID_VALUE);
	REQUIRE(!graph->other, NOT_SUPPORTED);
	*out = graph_copy(graph, KIND_EXEC);
	(*out)->flags = flags;
	if (graph->has_memory) {
		graph->other = *out;
		(*out)->other = graph;
	}
	return CUDA_SUCCESS;
}

/* Nothing is ever written to the error node or the log that follow. */
SAME_AS(cuGraphInstantiateWithFlags, cuGraphInstantiate, (out, graph, 0), CUgraphExec *out,
        CUgraph graph)
SAME_AS(cuGraphInstantiateWithFlags, cuGraphInstantiate_v2, (out, graph, 0), CUgraphExec *out,
        CUgraph graph)

#define ENTER_EXEC()                                                                               \
	ENTER();                                                                                   \
	REQUIRE(object_is(exec, KIND_EXEC), INVALID_VALUE)

API cuGraphExecDestroy(CUgraphExec exec)
{
	ENTER_EXEC();
	graph_free(exec);
	return CUDA_SUCCESS;
}

static CUresult update(CUgraphExec exec, CUgraph graph, int *result)
{
	ENTER_EXEC();
	REQUIRE(result && object_is(graph, KIND_GRAPH), INVALID_VALUE);

	struct graph *fresh = graph_copy(graph, KIND_EXEC);
	struct graph_node *from, *to;

	*result = fresh->count == exec->count ? UPDATE_SUCCESS : UPDATE_TOPOLOGY_CHANGED;
	for (int swapping = 0; swapping <= 1 && !*result; swapping++) {
		for (from = TAILQ_FIRST(&fresh->nodes), to = TAILQ_FIRST(&exec->nodes); from && to;
		     from = TAILQ_NEXT(from, link), to = TAILQ_NEXT(to, link)) {
			struct work old = to->work;

			if (old.type != from->work.type)
				*result = UPDATE_TOPOLOGY_CHANGED;
			if (swapping) {
				to->work = from->work;
				from->work = old;
			}
		}
	}
	graph_free(fresh);
	return *result ? CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE : CUDA_SUCCESS;
}

SAME_AS(update, cuGraphExecUpdate, (exec, graph, result), CUgraphExec exec, CUgraph graph,
        CUgraphNode *error_node UNUSED, int *result)
SAME_AS(update, cuGraphExecUpdate_v2, (exec, graph, result), CUgraphExec exec, CUgraph graph,
        int *result)

API cuGraphExecKernelNodeSetParams_v2(CUgraphExec exec, CUgraphNode handle,
                                      const CUDA_KERNEL_NODE_PARAMS *kernel)
{
	ENTER_EXEC();
	for (struct graph_node *each = TAILQ_FIRST(&exec->nodes); kernel && each;
	     each = TAILQ_NEXT(each, link))
		if (each->original == handle && each->work.type == NODE_KERNEL)
			return kernel_work(kernel->function ? kernel->function : kernel->kernel,
			                   kernel->params, kernel->extra, &each->work);
	return CUDA_ERROR_INVALID_VALUE;
}

SAME_AS(cuGraphExecKernelNodeSetParams_v2, cuGraphExecKernelNodeSetParams, (exec, handle, kernel),
        CUgraphExec exec, CUgraphNode handle, const CUDA_KERNEL_NODE_PARAMS *kernel)

API cuGraphExecNodeSetParams(CUgraphExec exec, CUgraphNode handle, const CUgraphNodeParams *params)
{
	REQUIRE(params && params->type == NODE_KERNEL, NOT_SUPPORTED);
	return cuGraphExecKernelNodeSetParams_v2(exec, handle, &params->kernel);
}

/* Grows the device's reserve to the most that a run of the graph will have allocated at once. */
static CUresult reserve_for(const struct graph *exec, struct device *device)
{
	uint64_t used = device->graph_memory.used, peak = 0;

	for (const struct graph_node *each = first(exec); each; each = next(each))
		if (each->work.type == NODE_MEM_ALLOC && each->work.memory->mapped &&
		    each->work.memory->span->heap->device == device)
			used -= each->work.memory->rounded;
	for (const struct graph_node *each = first(exec); each; each = next(each)) {
		bool allocates = each->work.type == NODE_MEM_ALLOC;

		if ((!allocates && each->work.type != NODE_MEM_FREE) ||
		    each->work.memory->span->heap->device != device)
			continue;

		uint64_t size = each->work.memory->rounded;

		used = allocates ? used + size : greater(used, size) - size;
		peak = greater(peak, used);
	}
	return reserve_grow(&device->graph_memory, device, false, peak);
}

static CUresult upload(const struct graph *exec, struct context *context)
{
	for (const struct graph_node *each = first(exec); each; each = next(each)) {
		if (each->work.type != NODE_KERNEL)
			continue;

		/* A kernel of another context's module runs here all the same. */
		CUresult loaded = function_load(each->work.kernel.function, context);

		REQUIRE(loaded != CUDA_ERROR_OUT_OF_MEMORY, OUT_OF_MEMORY);
		TRY(context_grow_stack(context, each->work.kernel.function->local_bytes));
	}
	for (int i = 0; exec->has_memory && i < device_count; i++)
		TRY(reserve_for(exec, &devices[i]));
	return CUDA_SUCCESS;
}

STREAM_API(cuGraphUpload, (exec, handle), CUgraphExec exec, CUstream handle)
{
	struct stream *stream;

	ENTER_EXEC();
	TRY(stream_use(handle, &stream));
	return upload(exec, stream->object.context);
}

static CUresult instantiate_with(CUgraphExec *out, CUgraph graph,
                                 CUDA_GRAPH_INSTANTIATE_PARAMS *params, CUstream standard)
{
	REQUIRE(params, INVALID_VALUE);

	CUresult result = cuGraphInstantiateWithFlags(out, graph, params->flags);

	if (!result && params->flags & INSTANTIATE_UPLOAD) {
		result =
		    cuGraphUpload(*out, params->upload_stream ? params->upload_stream : standard);
		if (result)
			cuGraphExecDestroy(*out);
	}
	params->error_node = NULL;
	params->result = result != CUDA_SUCCESS;
	return result;
}

SAME_AS(instantiate_with, cuGraphInstantiateWithParams, (out, graph, params, NULL),
        CUgraphExec *out, CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS *params)
SAME_AS(instantiate_with, cuGraphInstantiateWithParams_ptsz,
        (out, graph, params, CU_STREAM_PER_THREAD), CUgraphExec *out, CUgraph graph,
        CUDA_GRAPH_INSTANTIATE_PARAMS *params)

/* All at once and before anything can wait, so that no trim comes between this and the upload. */
static void run_memory_nodes(const struct graph *exec)
{
	for (const struct graph_node *each = first(exec); each; each = next(each)) {
		if (each->work.type == NODE_MEM_ALLOC)
			graph_memory_map(each->work.memory);
		if (each->work.type == NODE_MEM_FREE)
			graph_memory_unmap(each->work.memory);
	}
}

static bool is_plain_kernel(const struct graph_node *each)
{
	return each && each->work.type == NODE_KERNEL && !each->work.kernel.op.step;
}

/* A run of kernels takes one place in the queue, so a graph can queue far more than launches can.
 */
static CUresult run(const struct graph *exec, struct stream *stream)
{
	for (const struct graph_node *each = first(exec); each; each = next(each)) {
		struct work work = each->work;

		while (is_plain_kernel(each) && is_plain_kernel(next(each))) {
			each = next(each);
			work.kernel.op.ns += each->work.kernel.op.ns;
			work.kernel.op.kernels++;
		}
		TRY(stream_run(stream, &work));
		REQUIRE(object_is(exec, KIND_EXEC), INVALID_VALUE);
	}
	return CUDA_SUCCESS;
}

STREAM_API(cuGraphLaunch, (exec, handle), CUgraphExec exec, CUstream handle)
{
	struct stream *stream;

	ENTER_EXEC();
	TRY(stream_use(handle, &stream));
	TRY(capture_forbid_stream(stream));
	if (exec->has_memory && !(exec->flags & INSTANTIATE_AUTO_FREE))
		for (const struct graph_node *each = first(exec); each; each = next(each))
			REQUIRE(each->work.type != NODE_MEM_ALLOC || !each->work.memory->mapped,
			        INVALID_VALUE);
	TRY(upload(exec, stream->object.context));
	if (exec->has_memory)
		run_memory_nodes(exec);
	return run(exec, stream);
}
