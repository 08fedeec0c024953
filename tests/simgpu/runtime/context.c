/* Loading the driver, each thread's device, and errors. */
#include "runtime.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

enum { MAX_DEVICES = 16 };

static __typeof__(&cuGetProcAddress) look_up;
static CUresult start_result;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static CUcontext primaries[MAX_DEVICES]; /* guarded by mutex */

static __thread int thread_device;
static __thread cudaError_t last_error;

static void load(void)
{
	void *library = dlopen("libcuda.so.1", RTLD_NOW);

	look_up = library ? dlsym(library, "cuGetProcAddress_v2") : NULL;
}

static CUresult absent(void)
{
	return (CUresult)cudaErrorInsufficientDriver;
}

void *driver_find(const char *name, int version)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	void *address = NULL;

	pthread_once(&once, load);
	if (look_up)
		look_up(name, &address, version, 0, NULL);
	return address ?: absent;
}

static void release_primaries(void)
{
	for (int device = 0; device < MAX_DEVICES; device++)
		if (primaries[device])
			DRIVER(cuDevicePrimaryCtxRelease)(device);
	start_result = CUDA_ERROR_DEINITIALIZED;
}

static void *rest(void *unused)
{
	for (;;)
		pause();
	return unused;
}

/*
 * NVIDIA's driver has threads of its own. A process with none skips the atomic steps in glibc and
 * libstdc++, and would be faster than any on a card.
 */
static void start_thread(void)
{
	pthread_t thread;
	sigset_t all;
	sigset_t old;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &old);
	if (pthread_create(&thread, NULL, rest, NULL) != 0)
		abort();
	pthread_sigmask(SIG_SETMASK, &old, NULL);
}

static void start(void)
{
	start_result = DRIVER(cuInit)(0);
	start_thread();
	if (atexit(release_primaries) != 0)
		abort();
}

CUresult runtime_start(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, start);
	return start_result;
}

static CUresult use_device(int device)
{
	CUresult result = CUDA_SUCCESS;

	if (device < 0 || device >= MAX_DEVICES)
		return CUDA_ERROR_INVALID_DEVICE;
	pthread_mutex_lock(&mutex);
	if (!primaries[device])
		result = DRIVER(cuDevicePrimaryCtxRetain)(&primaries[device], device);
	pthread_mutex_unlock(&mutex);
	if (result != CUDA_SUCCESS)
		return result;
	thread_device = device;
	return DRIVER(cuCtxSetCurrent)(primaries[device]);
}

CUresult runtime_enter(void)
{
	CUcontext current = NULL;
	CUresult result = runtime_start() ?: DRIVER(cuCtxGetCurrent)(&current);

	return result || current ? result : use_device(thread_device);
}

cudaError_t runtime_note(CUresult result)
{
	if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY)
		last_error = (cudaError_t)result;
	return (cudaError_t)result;
}

cudaError_t cudaSetDevice(int device)
{
	return runtime_note(runtime_start() ?: use_device(device));
}

cudaError_t cudaGetDevice(int *device)
{
	CUcontext current = NULL;
	CUresult result = runtime_start() ?: DRIVER(cuCtxGetCurrent)(&current);

	*device = thread_device;
	return runtime_note(result || !current ? result : DRIVER(cuCtxGetDevice)(device));
}

cudaError_t cudaGetLastError(void)
{
	cudaError_t error = last_error;

	last_error = cudaSuccess;
	return error;
}

cudaError_t cudaPeekAtLastError(void)
{
	return last_error;
}

const char *cudaGetErrorName(cudaError_t error)
{
	const char *name = NULL;

	DRIVER(cuGetErrorName)((CUresult)error, &name);
	return name ?: "cudaErrorUnknown";
}

const char *cudaGetErrorString(cudaError_t error)
{
	const char *text = NULL;

	DRIVER(cuGetErrorString)((CUresult)error, &text);
	return text ?: "no driver that knows this error is loaded";
}

cudaError_t cudaDriverGetVersion(int *driverVersion)
{
	*driverVersion = 0;
	DRIVER(cuDriverGetVersion)(driverVersion);
	return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *runtimeVersion)
{
	*runtimeVersion = CUDART_VERSION;
	return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *symbol, void **funcPtr,
                                             unsigned cudaVersion, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *driverStatus)
{
	IN_DRIVER(cuGetProcAddress, symbol, funcPtr, (int)cudaVersion, flags,
	          (CUdriverProcAddressQueryResult *)driverStatus);
}

cudaError_t cudaGetDriverEntryPoint(const char *symbol, void **funcPtr, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *driverStatus)
{
	return cudaGetDriverEntryPointByVersion(symbol, funcPtr, CUDART_VERSION, flags,
	                                        driverStatus);
}
