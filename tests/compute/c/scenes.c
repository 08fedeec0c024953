/*
 * Plays one scene that pacing could break or hang, and exits with 0 if it went well.
 * Those that meet need the simulator.
 */
#define _GNU_SOURCE
#include "client.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum { MICROSECOND = 1000, MILLISECOND = 1000000, ROUNDS = 60 };

static void *context, *kernel;
static char **arguments;

static void launch_some(void *stream, int count)
{
	for (int i = 0; i < count; i++)
		launch(kernel, stream, 5 * (uint64_t)MICROSECOND);
}

static void *launch_beside(void *done)
{
	CU(cuCtxSetCurrent, context);

	void *stream = new_stream(NON_BLOCKING);

	for (; sem_trywait(done) != 0; nap(MILLISECOND))
		launch_some(stream, 3);
	return NULL;
}

/* Captures in the strictest mode, right after and beside work that is still being timed. */
static void capture(void)
{
	void *origin = new_stream(0);
	void *branch = new_stream(NON_BLOCKING);
	void *event;
	pthread_t thread;
	sem_t done;

	CU(cuEventCreate, &event, 0);
	sem_init(&done, 0, 0);
	pthread_create(&thread, NULL, launch_beside, &done);
	for (int round = 0; round < ROUNDS; round++) {
		launch_some(origin, round % 7);
		launch_some(NULL, 5 + round % 5);
		CU(cuStreamBeginCapture_v2, origin, CAPTURE_GLOBAL);
		launch_some(origin, 2);
		launch_some(branch, 5 + round % 3);
		CU(cuEventRecord, event, origin);
		CU(cuStreamWaitEvent, branch, event, 0);
		launch_some(branch, 2);
		nap(MILLISECOND);
		CU(cuEventRecord, event, branch);
		CU(cuStreamWaitEvent, origin, event, 0);

		void *exec = end_capture(origin);

		CU(cuGraphLaunch, exec, origin);
		CU(cuStreamSynchronize, origin);
		CU(cuGraphExecDestroy, exec);
	}
	sem_post(&done);
	pthread_join(thread, NULL);
}

/* Ends streams and contexts that have work queued, and more streams than can be followed at once.
 */
static void churn(void)
{
	for (int round = 0; round < ROUNDS; round++) {
		void *stream = new_stream(NON_BLOCKING);

		launch_some(stream, 20);
		CU(cuStreamDestroy_v2, stream);
		launch_some(NULL, 20);
		if (round % 20 == 10)
			CU(cuDevicePrimaryCtxReset_v2, 0);
		use_device(0);
		CU(cuDevicePrimaryCtxRelease_v2, 0);
		if (round % 20 == 10) {
			use_device(0);
			kernel = load_kernel("work");
		}
	}
	for (int i = 0; i < 600; i++)
		launch_some(new_stream(NON_BLOCKING), 1);
}

static void await(void *released)
{
	sem_wait(released);
}

/* Queues launches behind something that only the program itself can release. */
static void blocked(void)
{
	void *stream = new_stream(NON_BLOCKING);
	static sem_t released;

	sem_init(&released, 0, 0);
	launch_some(stream, 1);
	CU(cuLaunchHostFunc, stream, await, &released);
	launch_some(stream, 6);
	sem_post(&released);
	CU(cuStreamSynchronize, stream);
}

/* Leaves a stream with launches that have no event after them yet, most of the time. */
static void launch_run(void *stream, int round)
{
	launch_some(stream, 100 + round);
}

/* Two blocking streams stay independent, whatever was launched on the legacy stream before. */
static void order(void)
{
	void *first = new_stream(0);
	void *second = new_stream(0);
	static sem_t released;
	uint64_t address;

	sem_init(&released, 0, 0);
	CU(cuMemAlloc_v2, &address, (size_t)1);
	for (int round = 0; round < ROUNDS / 3; round++) {
		launch_run(NULL, round);
		CU(cuLaunchHostFunc, first, await, &released);
		nap(5 * (int64_t)MILLISECOND);
		CU(cuMemsetD8Async, address, 0, (size_t)1, second);
		CU(cuStreamSynchronize, second);
		sem_post(&released);
		CU(cuCtxSynchronize);
	}
}

/* A blocking stream's work ends without waiting for a later launch on the legacy stream. */
static void later(void)
{
	void *stream = new_stream(0);
	void *meeting = load_kernel("simgpu_meet");
	uint64_t ns = 0;
	uint64_t mine = 0;
	uint64_t theirs = 1;
	void *other;

	CU(cuCtxCreate_v2, &other, 0, 0);

	void *release = load_kernel("simgpu_meet");

	for (uint64_t step = 1; step <= ROUNDS / 3; step++) {
		CU(cuCtxSetCurrent, context);
		launch_run(stream, (int)step);
		CU(cuLaunchKernel, meeting, ONE_THREAD, NULL,
		   (void *[]){&ns, &mine, &theirs, &step}, NULL);
		CU(cuStreamSynchronize, stream);
		CU(cuCtxSetCurrent, other);
		CU(cuLaunchKernel, release, ONE_THREAD, NULL,
		   (void *[]){&ns, &theirs, &mine, &step}, NULL);
		CU(cuCtxSynchronize);
	}
}

/* Makes a green context current again and again, which fails while another thread has it. */
static void green(void)
{
	void *handle;

	CU(cuCtxFromGreenCtx, &handle, new_green_context());
	for (int round = 0; round < ROUNDS; round++) {
		CU(cuCtxSetCurrent, handle);
		launch_run(NULL, round);
		for (int64_t end = now() + MILLISECOND; now() < end;) {
			CU(cuCtxSetCurrent, context);
			CU(cuCtxSetCurrent, handle);
		}
	}
}

/* Captures into a graph again, right after work that is still being timed. */
static void recapture(void)
{
	void *stream = new_stream(0);
	void *graph;
	Dl_info ours;
	Dl_info found;

	dladdr(find("cuStreamBeginCapture_v2"), &ours);
	dladdr(find("cuStreamBeginRecaptureToGraph"), &found);
	if (found.dli_fbase != ours.dli_fbase)
		errx(1, "recapture goes straight to %s", found.dli_fname);
	CU(cuGraphCreate, &graph, 0);
	for (int round = 0; round < ROUNDS / 3; round++) {
		launch_run(stream, round);
		CU(cuStreamBeginRecaptureToGraph, stream, CAPTURE_GLOBAL, graph, NULL, NULL);
		launch_some(stream, 2);
		nap(MILLISECOND);
		CU(cuStreamEndCapture, stream, &graph);
	}
}

static uint64_t argument(int index)
{
	if (!arguments[index])
		errx(2, "too few arguments");
	return strtoull(arguments[index], NULL, 10);
}

/*
 * meet SIDE STEPS DELAY: on each device in turn, launches kernels that each wait for one of the
 * other side, 0 or 1. That is on the next device, if there are two. It starts after DELAY ms.
 */
static void meet(void)
{
	uint64_t side = argument(0);
	uint64_t steps = argument(1);
	uint64_t ns = MILLISECOND;
	void *contexts[2];
	void *kernels[2];
	int devices;

	CU(cuDeviceGetCount, &devices);
	devices = devices > 1 ? 2 : 1;
	for (int i = 0; i < devices; i++) {
		contexts[i] = use_device(i);
		kernels[i] = load_kernel("simgpu_meet");
	}
	nap((int64_t)argument(2) * MILLISECOND);
	for (uint64_t step = 1; step <= steps; step++) {
		uint64_t device = (side + step) % (uint64_t)devices;
		uint64_t mine = 2 * (step % 2) + side;
		uint64_t theirs = mine ^ 1;

		CU(cuCtxSetCurrent, contexts[device]);
		CU(cuLaunchKernel, kernels[device], ONE_THREAD, NULL,
		   (void *[]){&ns, &mine, &theirs, &step}, NULL);
	}
	for (int i = 0; i < devices; i++) {
		CU(cuCtxSetCurrent, contexts[i]);
		CU(cuCtxSynchronize);
	}
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*play)(void);
	} scenes[] = {{"capture", capture}, {"churn", churn},        {"blocked", blocked},
	              {"meet", meet},       {"order", order},        {"later", later},
	              {"green", green},     {"recapture", recapture}};

	for (size_t i = 0; argc > 1 && i < sizeof(scenes) / sizeof(scenes[0]); i++) {
		if (strcmp(argv[1], scenes[i].name) != 0)
			continue;
		arguments = argv + 2;
		context = use_device(0);
		kernel = load_kernel("work");
		scenes[i].play();
		return 0;
	}
	errx(2, "name one of the scenes in scenes.c");
}
