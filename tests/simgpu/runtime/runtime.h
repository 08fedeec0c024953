/*
 * A test double of libcudart, written from its public header on top of the driver API.
 *
 * It treats the driver as NVIDIA's runtime is seen to: it loads libcuda.so.1 at its first call,
 * takes every function from cuGetProcAddress, uses primary contexts, and lets go of them at exit.
 * The two APIs give their errors the same numbers and their handles the same types.
 */
#ifndef SIMGPU_RUNTIME_H
#define SIMGPU_RUNTIME_H

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define UNUSED __attribute__((unused))

#pragma GCC visibility push(hidden)

/* Gives a function that fails if there is no driver, or the driver lacks this one. */
void *driver_find(const char *name, int version);

/* Starts the driver. */
CUresult runtime_start(void);

/* The same, and makes the thread's device current if no context is. */
CUresult runtime_enter(void);

/* Keeps an error for cudaGetLastError. */
cudaError_t runtime_note(CUresult result);

#pragma GCC visibility pop

/* The variant of a driver's function that a release of CUDA uses. */
#define DRIVER_AT(version, text, name)                                                             \
	({                                                                                         \
		static void *kept;                                                                 \
		void *found = __atomic_load_n(&kept, __ATOMIC_ACQUIRE);                            \
		if (!found)                                                                        \
			__atomic_store_n(&kept, found = driver_find(text, version),                \
			                 __ATOMIC_RELEASE);                                        \
		(__typeof__(&(name)))found;                                                        \
	})
#define DRIVER(name) DRIVER_AT(12000, #name, name)

/* Bodies for functions that are one call of the driver, which needs a context or does not. */
#define IN_CONTEXT(name, ...)                                                                      \
	return runtime_note(runtime_enter() ?: DRIVER_AT(12000, #name, name)(__VA_ARGS__))
#define IN_DRIVER(name, ...)                                                                       \
	return runtime_note(runtime_start() ?: DRIVER_AT(12000, #name, name)(__VA_ARGS__))

#endif
