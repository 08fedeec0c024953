/*
 * Usage: scenarios [NAME [COPIES]]. With no name, lists them. Those named peer_* are parts of other
 * tests.
 */
#include "scenario.h"

static struct {
	const char *name;
	void (*run)(void);
} scenarios[64];
static size_t count, free_at_start;

CUcontext primary;

void enlist(const char *name, void (*run)(void))
{
	scenarios[count].name = name;
	scenarios[count++].run = run;
}

void equal(long long got, long long want, const char *what, const char *file, int line)
{
	if (got == want)
		return;
	(void)fprintf(stderr, "%s:%d: %s is %lld, not %lld\n", file, line, what, got, want);
	_exit(1);
}

size_t used(void)
{
	size_t left, total;

	OK(cuMemGetInfo(&left, &total));
	return free_at_start - left;
}

CUdeviceptr alloc(size_t size)
{
	CUdeviceptr address;

	OK(cuMemAlloc(&address, size));
	return address;
}

CUfunction kernel(const char *name)
{
	CUmodule module;
	CUfunction function;

	OK(cuModuleLoadData(&module, "anything"));
	OK(cuModuleGetFunction(&function, module, name));
	return function;
}

CUstream new_stream(unsigned flags)
{
	CUstream stream;

	OK(cuStreamCreate(&stream, flags));
	return stream;
}

CUresult launch(CUfunction function, CUstream stream, uint64_t ns)
{
	return cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, (void *[]){&ns}, NULL);
}

CUevent record(CUstream stream)
{
	CUevent event;

	OK(cuEventCreate(&event, 0));
	OK(cuEventRecord(event, stream));
	return event;
}

long long microseconds(CUevent start, CUevent end)
{
	float ms;

	OK(cuEventSynchronize(end));
	OK(cuEventElapsedTime(&ms, start, end));
	return (long long)(ms * 1000.0 + 0.49);
}

pid_t spawn(const char *scenario, const void *bytes, size_t size)
{
	int ends[2];

	EQUAL(pipe(ends), 0);
	EQUAL(write(ends[1], bytes, size), size);

	pid_t child = fork();

	if (!child) {
		dup2(ends[0], STDIN_FILENO);
		execl("/proc/self/exe", "scenario", scenario, NULL);
		_exit(1);
	}
	close(ends[0]);
	close(ends[1]);
	return child;
}

void receive(void *bytes, size_t size)
{
	EQUAL(read(STDIN_FILENO, bytes, size), size);
}

void join(pid_t child)
{
	int status;

	EQUAL(waitpid(child, &status, 0), child);
	EQUAL(status, 0);
}

int main(int argc, char **argv)
{
	size_t total;

	for (long copies = argc > 2 ? strtol(argv[2], NULL, 10) : 1; copies > 1 && fork(); copies--)
		;
	for (size_t i = 0; i < count; i++) {
		if (argc < 2) {
			puts(scenarios[i].name);
		} else if (strcmp(argv[1], scenarios[i].name) == 0) {
			OK(cuInit(0));
			OK(cuDevicePrimaryCtxRetain(&primary, 0));
			OK(cuCtxSetCurrent(primary));
			OK(cuMemGetInfo(&free_at_start, &total));
			scenarios[i].run();
			return 0;
		}
	}
	return argc > 1;
}
