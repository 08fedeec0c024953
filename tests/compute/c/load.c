/*
 * Loads the first GPU that it sees, simulated or real, or with --ranks the first few.
 *
 *   --kernel NS      how long each kernel works
 *   --route NAME     how it is launched: see `routes`
 *   --streams N      launch on that many streams by turns; 0 is the default stream
 *   --green          make them in a green context
 *   --blocking       make a blocking stream too, and leave it idle
 *   --pace NS        work on the CPU for that long before each launch, as Python does
 *   --burst N        synchronise after that many launches; 0 is never
 *   --tiny N         begin each such burst with that many more kernels, of 2 µs
 *   --overlap NS     but first sleep for that long, as for work on the CPU
 *   --pause NS       then sleep for about that long
 *   --every NS       or serve each burst as a request, at random times with that mean between them
 *   --clump N        of which that many arrive together
 *   --processes N
 *   --ranks          give each process a GPU of its own
 *   --meet N         have two ranks meet in a collective after each N launches, on the simulator
 *   --job N          a number that no other load which meets has
 *   --driver PATH    load this in place of libcuda.so.1
 *
 * It prints the pids of its processes once all have a context. Then it answers each
 * line of its input with one, until that ends:
 *
 *   run, rest        start or stop launching
 *   launched         nanoseconds of work launched so far
 *   latencies        nanoseconds that each burst has taken, from its arrival
 */
#include "client.h"

#include <getopt.h>
#include <math.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_PROCESSES = 64, MAX_STREAMS = 64, MAX_BURSTS = 1 << 16, GRAPH_KERNELS = 10 };

static uint64_t kernel_ns = 1000000, streams = 1, burst, pause_ns, every_ns, clump = 1,
		processes = 1, pace_ns, overlap_ns, meet, job, tiny;
static bool green, blocking, ranks;
static void *kernel, *graph;

/* Shared by all the processes. */
static struct {
	_Atomic bool running;
	_Atomic uint64_t ready, launched, bursts;
	int64_t latencies[MAX_BURSTS];
} * board;

#define PARAMS ((void *[]){&kernel_ns})

struct config {
	unsigned shape[7];
	void *stream, *attributes;
	unsigned attribute_count;
};

struct device_launch {
	void *kernel;
	unsigned shape[7];
	void *stream, **params;
};

#define ROUTES(X)                                                                                  \
	X(cuLaunchKernel, kernel, ONE_THREAD, stream, PARAMS, NULL)                                \
	X(cuLaunchKernel_ptsz, kernel, ONE_THREAD, stream, PARAMS, NULL)                           \
	X(cuLaunchKernelEx, &(struct config){{ONE_THREAD}, stream, NULL, 0}, kernel, PARAMS, NULL) \
	X(cuLaunchKernelEx_ptsz, &(struct config){{ONE_THREAD}, stream, NULL, 0}, kernel, PARAMS,  \
	  NULL)                                                                                    \
	X(cuLaunchCooperativeKernel, kernel, ONE_THREAD, stream, PARAMS)                           \
	X(cuLaunchCooperativeKernel_ptsz, kernel, ONE_THREAD, stream, PARAMS)                      \
	X(cuLaunchCooperativeKernelMultiDevice,                                                    \
	  &(struct device_launch){kernel, {ONE_THREAD}, stream, PARAMS}, 1, 0)                     \
	X(cuGraphLaunch, graph, stream)                                                            \
	X(cuGraphLaunch_ptsz, graph, stream)                                                       \
	X(cuLaunch, kernel)                                                                        \
	X(cuLaunchGrid, kernel, 1, 1)                                                              \
	X(cuLaunchGridAsync, kernel, 1, 1, stream)

#define DEFINE(name, ...)                                                                          \
	static void by_##name(void *stream __attribute__((unused)))                                \
	{                                                                                          \
		CU(name, __VA_ARGS__);                                                             \
	}
ROUTES(DEFINE)

#define LIST(name, ...) {#name, by_##name},
static const struct route {
	const char *name;
	void (*launch)(void *stream);
} routes[] = {ROUTES(LIST)}, *route = routes;

/* Returns the work in one launch. */
static uint64_t prepare_route(void)
{
	if (strstr(route->name, "Graph")) {
		void *stream = new_stream(NON_BLOCKING);

		CU(cuStreamBeginCapture_v2, stream, CAPTURE_GLOBAL);
		for (int i = 0; i < GRAPH_KERNELS; i++)
			launch(kernel, stream, kernel_ns);
		graph = end_capture(stream);
		return GRAPH_KERNELS * kernel_ns;
	}
	if (!strstr(route->name, "Kernel")) {
		CU(cuFuncSetBlockShape, kernel, 1, 1, 1);
		CU(cuParamSetv, kernel, 0, &kernel_ns, (unsigned)sizeof(kernel_ns));
		CU(cuParamSetSize, kernel, (unsigned)sizeof(kernel_ns));
	}
	return kernel_ns;
}

static void end_burst(int64_t began)
{
	static unsigned short seed[3] = {1, 2, 3};

	if (overlap_ns)
		nap((int64_t)overlap_ns);
	CU(cuCtxSynchronize);
	board->latencies[board->bursts++ % MAX_BURSTS] = now() - began;
	/* An even pause would fall in step with the card's turns. */
	if (pause_ns)
		nap((int64_t)((double)pause_ns * (0.5 + erand48(seed))));
}

/* Waits for the next request, and returns when it arrived. The times are the same in each run. */
static int64_t next_arrival(void)
{
	static unsigned short seed[3] = {4, 5, 6};
	static int64_t arrival;

	if (!arrival)
		arrival = now();
	if (board->bursts % clump == 0)
		arrival -= (int64_t)((double)(every_ns * clump) * log(1 - erand48(seed)));

	int64_t left = arrival - now();

	if (left > 0)
		nap(left);
	return arrival;
}

static void meet_other_rank(void *stream, uint64_t rank)
{
	static void *meeting;
	static uint64_t step;
	uint64_t ns = 5000, mine = 2 * job + rank, theirs = mine ^ 1;

	meeting = meeting ?: load_kernel("simgpu_meet");
	step++;
	CU(cuLaunchKernel, meeting, ONE_THREAD, stream, (void *[]){&ns, &mine, &theirs, &step},
	   NULL);
}

/* The time that a launch takes is a part of the pace, as long as it is less. */
static void keep_pace(void)
{
	static int64_t last;

	while (pace_ns && now() - last < (int64_t)pace_ns)
		;
	last = pace_ns ? now() : 0;
}

static void work(uint64_t rank)
{
	void *stream[MAX_STREAMS] = {NULL};
	int64_t began = 0;

	use_device((int)rank);
	kernel = load_kernel("work");
	for (uint64_t i = 0; i < streams; i++) {
		if (green)
			CU(cuGreenCtxStreamCreate, &stream[i], new_green_context(), NON_BLOCKING,
			   0);
		else
			stream[i] = new_stream(NON_BLOCKING);
	}
	if (blocking)
		new_stream(0);

	uint64_t launch_ns = prepare_route();

	board->ready++;
	for (uint64_t count = 0;;) {
		while (!board->running)
			nap(2000000);
		if (burst && count % burst == 0)
			began = every_ns ? next_arrival() : now();
		for (uint64_t i = 0; burst && count % burst == 0 && i < tiny; i++)
			launch(kernel, stream[0], 2000);
		keep_pace();
		route->launch(stream[streams ? count % streams : 0]);
		board->launched += launch_ns;
		if (++count, meet && count % meet == 0)
			meet_other_rank(stream[0], rank);
		if (burst && count % burst == 0)
			end_burst(began);
	}
}

static uint64_t number(uint64_t least, uint64_t most)
{
	char *end;
	uint64_t value = strtoull(optarg, &end, 10);

	if (end == optarg || *end || value < least || value > most)
		errx(2, "%s is not a number from %lu to %lu", optarg, least, most);
	return value;
}

static const struct route *route_named(const char *name)
{
	for (size_t i = 0; i < sizeof(routes) / sizeof(routes[0]); i++)
		if (strcmp(routes[i].name, name) == 0)
			return &routes[i];
	errx(2, "%s is not a function that launches", name);
}

static void read_options(int argc, char **argv)
{
	static const struct option options[] = {
	    {"kernel", 1, NULL, 'k'},  {"route", 1, NULL, 'r'}, {"streams", 1, NULL, 's'},
	    {"burst", 1, NULL, 'b'},   {"pause", 1, NULL, 'p'}, {"processes", 1, NULL, 'n'},
	    {"driver", 1, NULL, 'd'},  {"green", 0, NULL, 'g'}, {"blocking", 0, NULL, 'l'},
	    {"every", 1, NULL, 'e'},   {"clump", 1, NULL, 'c'}, {"pace", 1, NULL, 'a'},
	    {"overlap", 1, NULL, 'o'}, {"ranks", 0, NULL, 'R'}, {"meet", 1, NULL, 'm'},
	    {"job", 1, NULL, 'j'},     {"tiny", 1, NULL, 't'},  {NULL, 0, NULL, 0},
	};

	for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
		if (option == 'k')
			kernel_ns = number(0, INT64_MAX);
		else if (option == 'r')
			route = route_named(optarg);
		else if (option == 's')
			streams = number(0, MAX_STREAMS);
		else if (option == 'b')
			burst = number(0, INT64_MAX);
		else if (option == 'p')
			pause_ns = number(0, INT64_MAX / 2);
		else if (option == 'e')
			every_ns = number(0, INT32_MAX);
		else if (option == 'c')
			clump = number(1, MAX_BURSTS);
		else if (option == 'n')
			processes = number(1, MAX_PROCESSES);
		else if (option == 'a')
			pace_ns = number(0, INT32_MAX);
		else if (option == 'o')
			overlap_ns = number(0, INT32_MAX);
		else if (option == 'm')
			meet = number(1, INT32_MAX);
		else if (option == 'j')
			job = number(0, 1000);
		else if (option == 't')
			tiny = number(0, INT32_MAX);
		else if (option == 'R')
			ranks = true;
		else if (option == 'g')
			green = true;
		else if (option == 'l')
			blocking = true;
		else if (option == 'd')
			driver_path = optarg;
		else
			exit(2);
	}
}

static void answer(const char *command)
{
	if (strcmp(command, "run") == 0 || strcmp(command, "rest") == 0)
		board->running = strcmp(command, "run") == 0;
	else if (strcmp(command, "launched") == 0)
		printf("%lu", board->launched);
	else if (strcmp(command, "latencies") == 0)
		for (uint64_t i = 0; i < board->bursts && i < MAX_BURSTS; i++)
			printf("%ld ", board->latencies[i]);
	else
		errx(2, "%s is not a command", command);
}

int main(int argc, char **argv)
{
	pid_t pids[MAX_PROCESSES] = {0};
	char command[16];

	read_options(argc, argv);
	board =
	    mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (board == MAP_FAILED)
		err(1, "mmap");
	for (uint64_t i = 0; i < processes; i++) {
		pids[i] = fork();
		if (pids[i] < 0)
			err(1, "fork");
		if (pids[i] == 0) {
			prctl(PR_SET_PDEATHSIG, SIGKILL);
			work(ranks ? i : 0);
		}
	}
	for (; board->ready < processes; nap(2000000))
		if (waitpid(-1, NULL, WNOHANG))
			errx(1, "a process ended before it was ready");
	for (uint64_t i = 0; i < processes; i++)
		printf("%d ", pids[i]);
	while (puts("") >= 0 && fflush(stdout) == 0 && scanf("%15s", command) == 1)
		answer(command);

	int failed = 0;

	for (uint64_t i = 0; i < processes; i++) {
		int status;

		kill(pids[i], SIGKILL);
		waitpid(pids[i], &status, 0);
		failed |= !WIFSIGNALED(status) || WTERMSIG(status) != SIGKILL;
	}
	return failed;
}
