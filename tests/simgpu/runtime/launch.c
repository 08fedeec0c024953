/*
 * Kernels. nvcc's start-up code registers each with the address of its stub on the host, and its
 * code is loaded at its first use. Each runs for the same time, whatever its arguments.
 */
#include "runtime.h"

#include <pthread.h>

/* Several times as many as PyTorch and its libraries register. */
enum { PLACES = 1 << 20 };

static const uint64_t kernel_ns = 5000;

struct kernel {
	const void *stub;
	CUlibrary *library;
	const char *name;
	CUkernel handle; /* written under mutex */
};

struct configuration {
	dim3 grid, block;
	size_t shared;
	cudaStream_t stream;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct kernel *kernels[PLACES]; /* by stub; written under mutex */

static __thread struct configuration pushed[8];
static __thread unsigned depth;

static struct kernel **place_of(const void *stub)
{
	size_t i = (uintptr_t)stub * 0x9e3779b97f4a7c15 >> 44;

	while (kernels[i] && kernels[i]->stub != stub)
		i = (i + 1) % PLACES;
	return &kernels[i];
}

CUlibrary *__cudaRegisterFatBinary(void *image UNUSED)
{
	return calloc(1, sizeof(CUlibrary));
}

void __cudaRegisterFatBinaryEnd(void)
{
}

void __cudaRegisterVar(void)
{
}

void __cudaUnregisterFatBinary(CUlibrary *library)
{
	if (*library)
		DRIVER(cuLibraryUnload)(*library);
}

/* The parameters after these say nothing that is needed. */
void __cudaRegisterFunction(CUlibrary *library, const void *stub, const char *name)
{
	struct kernel *kernel = malloc(sizeof(*kernel));

	*kernel = (struct kernel){stub, library, name, NULL};
	pthread_mutex_lock(&mutex);
	*place_of(stub) = kernel;
	pthread_mutex_unlock(&mutex);
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream)
{
	pushed[depth++] = (struct configuration){grid, block, shared, stream};
	return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared,
                                       cudaStream_t *stream)
{
	const struct configuration *last = &pushed[--depth];

	*grid = last->grid;
	*block = last->block;
	*shared = last->shared;
	*stream = last->stream;
	return cudaSuccess;
}

static CUresult load(struct kernel *kernel)
{
	CUresult result = CUDA_SUCCESS;

	pthread_mutex_lock(&mutex);
	if (!*kernel->library)
		result =
		    DRIVER(cuLibraryLoadData)(kernel->library, "", NULL, NULL, 0, NULL, NULL, 0);
	result =
	    result ?: DRIVER(cuLibraryGetKernel)(&kernel->handle, *kernel->library, kernel->name);
	pthread_mutex_unlock(&mutex);
	return result;
}

cudaError_t cudaLaunchKernel(const void *func, dim3 gridDim, dim3 blockDim, void **args,
                             size_t sharedMem, cudaStream_t stream)
{
	struct kernel *kernel = *place_of(func);
	CUresult result = kernel ? runtime_enter() : (CUresult)cudaErrorInvalidDeviceFunction;

	if (result == CUDA_SUCCESS && !kernel->handle)
		result = load(kernel);
	if (result != CUDA_SUCCESS)
		return runtime_note(result);

	/* torch.cuda._sleep's kernel takes a number of cycles, which pass for nanoseconds. */
	void *time = strstr(kernel->name, "spin_kernel") ? args[0] : (void *)&kernel_ns;

	return runtime_note(DRIVER(cuLaunchKernel)((CUfunction)kernel->handle, gridDim.x, gridDim.y,
	                                           gridDim.z, blockDim.x, blockDim.y, blockDim.z,
	                                           sharedMem, stream, &time, NULL));
}

cudaError_t cudaLaunchCooperativeKernel(const void *func, dim3 gridDim, dim3 blockDim, void **args,
                                        size_t sharedMem, cudaStream_t stream)
{
	return cudaLaunchKernel(func, gridDim, blockDim, args, sharedMem, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *func, void **args)
{
	return cudaLaunchKernel(func, config->gridDim, config->blockDim, args,
	                        config->dynamicSmemBytes, config->stream);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attr, const void *func UNUSED)
{
	int device = 0;
	int major = 0;
	cudaError_t error =
	    cudaGetDevice(&device)
		?: cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);

	/* Every kernel is built for the card's own generation. */
	*attr = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024,
	                                    .numRegs = 32,
	                                    .binaryVersion = major == 7 ? 75 : 10 * major};
	attr->ptxVersion = attr->binaryVersion;
	return error ?: runtime_note(runtime_enter());
}

cudaError_t cudaFuncSetAttribute(const void *func UNUSED, enum cudaFuncAttribute attr UNUSED,
                                 int value UNUSED)
{
	return runtime_note(runtime_enter());
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *numBlocks,
                                                                   const void *func UNUSED,
                                                                   int blockSize UNUSED,
                                                                   size_t dynamicSMemSize UNUSED,
                                                                   unsigned flags UNUSED)
{
	*numBlocks = 2;
	return runtime_note(runtime_enter());
}
