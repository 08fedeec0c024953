/* The figures here are exact on any host, because all the work is queued before any of it runs. */
#include <semaphore.h>

#include "scenario.h"

/* The second event's 2.5 us, rounded down. */
enum { EVENT_US = 2 };

static sem_t gate;

static void wait_at_gate(void *unused)
{
	(void)unused;
	while (sem_wait(&gate))
		;
}

static void close_gate(CUstream stream)
{
	EQUAL(sem_init(&gate, 0, 0), 0);
	OK(cuLaunchHostFunc(stream, wait_at_gate, NULL));
}

static CUresult meet(CUfunction function, uint64_t mine, uint64_t theirs)
{
	uint64_t ns = MS, step = 1;

	return cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, NULL,
	                      (void *[]){&ns, &mine, &theirs, &step}, NULL);
}

SCENARIO(every_launch_route_runs_for_as_long_as_its_argument)
{
	uint64_t ns = MS;
	size_t size = sizeof(ns);
	void *params[] = {&ns};
	void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &ns, CU_LAUNCH_PARAM_BUFFER_SIZE, &size,
	                 CU_LAUNCH_PARAM_END};
	CUfunction f = kernel("any");
	CUstream stream = new_stream(0);
	CUDA_KERNEL_NODE_PARAMS node = {f, 1, 1, 1, 1, 1, 1, .kernelParams = params};
	CUgraph graph, inner;
	CUgraphNode added;
	CUgraphExec exec;

	OK(cuGraphCreate(&graph, 0));
	OK(cuGraphCreate(&inner, 0));
	OK(cuGraphAddKernelNode(&added, inner, NULL, 0, &node));
	OK(cuGraphAddKernelNode(&added, graph, NULL, 0, &node));
	OK(cuGraphAddChildGraphNode(&added, graph, &added, 1, inner));
	OK(cuGraphInstantiate(&exec, graph, 0));
	OK(cuParamSetv(f, 0, &ns, sizeof(ns)));
	close_gate(stream);

	CUevent start = record(stream);

	OK(launch(f, stream, ns));
	OK(cuLaunchKernel(f, 1, 1, 1, 1, 1, 1, 0, stream, NULL, extra));
	OK(cuLaunchKernelEx(&(CUlaunchConfig){1, 1, 1, 1, 1, 1, .hStream = stream}, f, params,
	                    NULL));
	OK(cuLaunchCooperativeKernel(f, 1, 1, 1, 1, 1, 1, 0, stream, params));
	OK(cuLaunchCooperativeKernelMultiDevice(
	    &(CUDA_LAUNCH_PARAMS){f, 1, 1, 1, 1, 1, 1, 0, stream, params}, 1, 0));
	OK(cuGraphLaunch(exec, stream));
	OK(cuLaunch(f));
	OK(cuLaunchGrid(f, 1, 1));
	OK(cuLaunchGridAsync(f, 1, 1, stream));

	CUevent end = record(stream);

	FAILS(cuEventQuery(start), NOT_READY);
	FAILS(cuStreamQuery(NULL), NOT_READY);
	OK(cuStreamQuery(new_stream(0)));
	sem_post(&gate);
	EQUAL(microseconds(start, end), 10000 + EVENT_US);
}

SCENARIO(contexts_take_turns_and_a_switch_costs_time)
{
	CUfunction f = kernel("any");
	CUcontext other;

	OK(cuCtxCreate(&other, NULL, 0, 0));
	OK(launch(kernel("any"), NULL, HOUR));
	OK(cuCtxSetCurrent(primary));
	close_gate(NULL);

	CUevent start = record(NULL);

	OK(launch(f, NULL, 19 * MS / 2));

	CUevent end = record(NULL);

	sem_post(&gate);
	/* Ten turns, with nine of the other's between them, and a switch to and from each. */
	EQUAL(microseconds(start, end), 9500 + 9 * (1000 + 2 * 50) + EVENT_US);
}

SCENARIO(the_queue_is_deep_but_not_endless)
{
	CUfunction f = kernel("any");

	close_gate(NULL);
	for (int i = 0; i < 1000; i++)
		OK(launch(f, NULL, 20000));

	CUevent early = record(NULL);

	sem_post(&gate);
	for (int i = 0; i < 1100; i++)
		OK(launch(f, NULL, 20000));
	OK(cuEventQuery(early));
}

SCENARIO(kernels_on_two_cards_wait_for_each_other)
{
	CUcontext other;

	OK(meet(kernel("simgpu_meet"), 1, 2));

	CUevent met = record(NULL);

	OK(cuCtxCreate(&other, NULL, 0, 1));
	OK(launch(kernel("any"), NULL, 20 * MS));
	OK(cuCtxSynchronize());
	FAILS(cuEventQuery(met), NOT_READY);
	OK(meet(kernel("simgpu_meet"), 2, 1));
	OK(cuStreamWaitEvent(NULL, met, 0));
	OK(cuCtxSynchronize());
	OK(cuEventQuery(met));
}

static CUgraph graph_of(CUfunction f, uint64_t ns, int kernels)
{
	CUgraph graph;

	OK(cuStreamBeginCapture(CU_STREAM_PER_THREAD, CU_STREAM_CAPTURE_MODE_GLOBAL));
	while (kernels--)
		OK(launch(f, CU_STREAM_PER_THREAD, ns));
	OK(cuStreamEndCapture(CU_STREAM_PER_THREAD, &graph));
	return graph;
}

SCENARIO(an_updated_graph_runs_its_new_kernels)
{
	CUfunction f = kernel("any");
	CUgraphExecUpdateResultInfo info;
	CUgraphExec exec;

	OK(cuGraphInstantiate(&exec, graph_of(f, HOUR, 2), 0));
	OK(cuGraphExecUpdate(exec, graph_of(f, MS, 2), &info));
	FAILS(cuGraphExecUpdate(exec, graph_of(f, HOUR, 3), &info), GRAPH_EXEC_UPDATE_FAILURE);
	close_gate(NULL);

	CUevent start = record(NULL);

	OK(cuGraphLaunch(exec, NULL));

	CUevent end = record(NULL);

	sem_post(&gate);
	EQUAL(microseconds(start, end), 2000 + EVENT_US);
}

/* Runs until it is killed, in every part of the libraries that touches shared state. */
SCENARIO(peer_hammers)
{
	CUfunction f = kernel("any");
	CUevent event = record(NULL);

	EQUAL(write(STDOUT_FILENO, "ready\n", 6), 6);
	for (size_t i = 0;; i++) {
		CUdeviceptr address = alloc((2 + i % 64) * MIB);

		OK(launch(f, NULL, 1000));
		OK(cuEventRecord(event, NULL));
		while (cuEventQuery(event) == CUDA_ERROR_NOT_READY)
			;
		OK(cuMemFree(address));
	}
}

SCENARIO(peer_records_beside_a_turn_that_never_ends)
{
	OK(launch(kernel("any"), NULL, HOUR));
	OK(cuCtxCreate(&(CUcontext){0}, NULL, 0, 0));
	printf("%d", cuEventQuery(record(NULL)));
}

SCENARIO(peer_computes)
{
	CUfunction f = kernel("any");
	uint64_t ns, count;

	receive(&ns, sizeof(ns));
	receive(&count, sizeof(count));
	while (count--)
		OK(launch(f, NULL, ns));
	OK(cuCtxSynchronize());
}
