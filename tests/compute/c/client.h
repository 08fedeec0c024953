/* The little of CUDA that load.c and scenes.c share. */
#ifndef COMPUTE_CLIENT_H
#define COMPUTE_CLIENT_H

#include <dlfcn.h>
#include <err.h>
#include <stdint.h>
#include <time.h>

/* Calls the driver by name, and ends the program if that fails. */
#define CU(name, ...)                                                                              \
	do {                                                                                       \
		static __thread int (*function)();                                                 \
		if (!function)                                                                     \
			function = (int (*)())find(#name);                                         \
		must(#name, function(__VA_ARGS__));                                                \
	} while (0)

#define ONE_THREAD 1, 1, 1, 1, 1, 1, 0

enum { NON_BLOCKING = 1, CAPTURE_GLOBAL = 0 };

/*
 * work(ns) runs for that long. It leaves out each jump of the clock by more than
 * 100 us, which is another context's turn, so its work is the same on a busy card.
 */
static const char kernel_source[] = ".version 6.0\n"
				    ".target sm_50\n"
				    ".address_size 64\n"
				    ".visible .entry work(.param .u64 ns) {\n"
				    ".reg .pred %jumped, %more;\n"
				    ".reg .s64 %left, %then, %now, %step;\n"
				    "ld.param.u64 %left, [ns];\n"
				    "mov.u64 %then, %globaltimer;\n"
				    "again:\n"
				    "mov.u64 %now, %globaltimer;\n"
				    "sub.s64 %step, %now, %then;\n"
				    "mov.s64 %then, %now;\n"
				    "setp.gt.s64 %jumped, %step, 100000;\n"
				    "@!%jumped sub.s64 %left, %left, %step;\n"
				    "setp.gt.s64 %more, %left, 0;\n"
				    "@%more bra again;\n"
				    "ret;\n"
				    "}\n";

static const char *driver_path = "libcuda.so.1";

static void *find(const char *name)
{
	void *library = dlopen(driver_path, RTLD_NOW);
	void *address = library ? dlsym(library, name) : NULL;

	if (!address)
		errx(1, "%s", dlerror());
	return address;
}

static void must(const char *name, int result)
{
	if (result)
		errx(1, "%s gave %d", name, result);
}

static inline int64_t now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static inline void nap(int64_t ns)
{
	nanosleep(&(struct timespec){ns / 1000000000, ns % 1000000000}, NULL);
}

/* Makes a device's primary context current, and returns it. */
static void *use_device(int ordinal)
{
	void *context;
	int device;

	CU(cuInit, 0);
	CU(cuDeviceGet, &device, ordinal);
	CU(cuDevicePrimaryCtxRetain, &context, device);
	CU(cuCtxSetCurrent, context);
	return context;
}

static void *load_kernel(const char *name)
{
	void *module;
	void *kernel;

	CU(cuModuleLoadData, &module, kernel_source);
	CU(cuModuleGetFunction, &kernel, module, name);
	return kernel;
}

static void *new_stream(unsigned flags)
{
	void *stream;

	CU(cuStreamCreate, &stream, flags);
	return stream;
}

/* Makes a green context of all the SMs of device 0. */
static void *new_green_context(void)
{
	enum { RESOURCE_SM = 1, DEFAULT_STREAM = 1 };
	uint64_t sms[32];
	void *description;
	void *green;

	CU(cuDeviceGetDevResource, 0, sms, RESOURCE_SM);
	CU(cuDevResourceGenerateDesc, &description, sms, 1);
	CU(cuGreenCtxCreate, &green, description, 0, DEFAULT_STREAM);
	return green;
}

static void launch(void *kernel, void *stream, uint64_t ns)
{
	CU(cuLaunchKernel, kernel, ONE_THREAD, stream, (void *[]){&ns}, NULL);
}

/* Ends a capture, and returns the executable graph. */
static void *end_capture(void *stream)
{
	void *graph;
	void *exec;

	CU(cuStreamEndCapture, stream, &graph);
	CU(cuGraphInstantiateWithFlags, &exec, graph, UINT64_C(0));
	CU(cuGraphDestroy, graph);
	return exec;
}

#endif
