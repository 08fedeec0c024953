/*
 * Our libcuda.so.1 hooks what allocates, frees, reports or launches.
 *
 * Includes and calls run one way: driver/ has the real library's functions and devices, memory/
 * builds on it, compute/ on both, and parking/ and the hooks beside those folders on all three.
 *
 * Lock order: context mutexes by rising GPU; the pools' mutex; pool accounts' mutexes
 * by rising GPU; any other mutex; any struct lock. A struct lock is never held
 * over a call to the driver.
 */
#ifndef GPU_SHARED_DRIVER_H
#define GPU_SHARED_DRIVER_H

#include "common/loader.h"
#include "cuda/driver/calls.h"
#include "cuda/driver/types.h"

/* In the build for parking, parking/entries.c exports every name, and calls the hooks. */
#ifdef PARKING
#define DECLARE(name, ...) CUresult name(__VA_ARGS__) __asm__("hook_" #name);
#else
#define DECLARE(name, ...) EXPORT CUresult name(__VA_ARGS__);
#endif
#define DECLARE_LAUNCH(name, arguments, ...) DECLARE(name, __VA_ARGS__)
HOOKED(DECLARE)
HOOKED_NEWER(DECLARE)
LAUNCHES(DECLARE_LAUNCH)

#define FIELD(name, ...) CUresult (*(name))(__VA_ARGS__);
#define LAUNCH_FIELD(name, arguments, ...) FIELD(name, __VA_ARGS__)

/* The real functions. One that this driver lacks is driver_missing: CUDA_ERROR_NOT_SUPPORTED. */
struct driver {
	HOOKED(FIELD) HOOKED_NEWER(FIELD) LAUNCHES(LAUNCH_FIELD) CALLED(FIELD)
};

extern struct driver driver;

CUresult driver_missing(void);

/* Defines a hook that is one expression, in which `real` is the driver's function of its name. */
#define HOOK(name, result, ...)                                                                    \
	CUresult name(__VA_ARGS__)                                                                 \
	{                                                                                          \
		CUresult (*real)(__VA_ARGS__) = driver.name;                                       \
		return (result);                                                                   \
	}

/*
 * Where each launch hook jumps. That is the driver, until a launch needs more: then
 * its route is pointed, with STORE, at a function that goes on to the driver.
 */
struct launch_routes {
	LAUNCHES(LAUNCH_FIELD)
};

extern struct launch_routes launch_routes;

/* Turns the stream given to a _ptsz call into one that means the same to any call. */
static inline CUstream per_thread(CUstream stream)
{
	return stream ? stream : CU_STREAM_PER_THREAD;
}

/* Whether work put on a stream runs, rather than being captured or refused. */
static inline bool stream_is_live(CUstream stream)
{
	CUstreamCaptureStatus status;

	return driver.cuStreamIsCapturing(stream, &status) == CUDA_SUCCESS &&
	       status == CU_STREAM_CAPTURE_STATUS_NONE;
}

/* Between these two, calls of our own cannot break a stream capture in the program. */
static inline CUstreamCaptureMode capture_relax(void)
{
	CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;

	driver.cuThreadExchangeStreamCaptureMode(&mode);
	return mode;
}

static inline void capture_restore(CUstreamCaptureMode mode)
{
	driver.cuThreadExchangeStreamCaptureMode(&mode);
}

#endif
