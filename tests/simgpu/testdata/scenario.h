/*
 * Scenarios are compiled against NVIDIA's own cuda.h, so they check the simulator's declarations as
 * well as its behaviour. Each starts with the primary context of device 0 current.
 */
#ifndef SIMGPU_SCENARIO_H
#define SIMGPU_SCENARIO_H

#define CUDA_ENABLE_DEPRECATED
#include <cuda.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)
#define MS ((uint64_t)1000000)
#define HOUR (3600000 * MS)

#define EQUAL(got, want) equal((long long)(got), (long long)(want), #got, __FILE__, __LINE__)
#define OK(call) EQUAL(call, CUDA_SUCCESS)
#define FAILS(call, error) EQUAL(call, CUDA_ERROR_##error)

#define SCENARIO(name)                                                                             \
	static void name(void);                                                                    \
	__attribute__((constructor)) static void enlist_##name(void)                               \
	{                                                                                          \
		enlist(#name, name);                                                               \
	}                                                                                          \
	static void name(void)

void enlist(const char *name, void (*run)(void));
void equal(long long got, long long want, const char *what, const char *file, int line);

extern CUcontext primary;

/* What has been taken from the current card since the scenario began. */
size_t used(void);

CUdeviceptr alloc(size_t size);
CUfunction kernel(const char *name);
CUstream new_stream(unsigned flags);
CUresult launch(CUfunction function, CUstream stream, uint64_t ns);
CUevent record(CUstream stream);
long long microseconds(CUevent start, CUevent end);

/* Runs a scenario in a fresh process, which is handed the bytes and inherits descriptors. */
pid_t spawn(const char *scenario, const void *bytes, size_t size);
void receive(void *bytes, size_t size);
void join(pid_t child);

#endif
