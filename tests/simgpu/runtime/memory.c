/* Allocations, pools, copies and fills. */
#include "runtime.h"

#define ADDRESS(pointer) ((CUdeviceptr)(pointer))

cudaError_t cudaMemGetInfo(size_t *free, size_t *total)
{
	IN_CONTEXT(cuMemGetInfo, free, total);
}

cudaError_t cudaMalloc(void **devPtr, size_t size)
{
	*devPtr = NULL;
	if (!size)
		return runtime_note(runtime_enter());
	IN_CONTEXT(cuMemAlloc, (CUdeviceptr *)devPtr, size);
}

cudaError_t cudaMallocManaged(void **devPtr, size_t size, unsigned flags)
{
	IN_CONTEXT(cuMemAllocManaged, (CUdeviceptr *)devPtr, size, flags);
}

cudaError_t cudaFree(void *devPtr)
{
	if (!devPtr)
		return runtime_note(runtime_enter());
	IN_CONTEXT(cuMemFree, ADDRESS(devPtr));
}

cudaError_t cudaMallocAsync(void **devPtr, size_t size, cudaStream_t hStream)
{
	IN_CONTEXT(cuMemAllocAsync, (CUdeviceptr *)devPtr, size, hStream);
}

cudaError_t cudaFreeAsync(void *devPtr, cudaStream_t hStream)
{
	IN_CONTEXT(cuMemFreeAsync, ADDRESS(devPtr), hStream);
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t *memPool, int device)
{
	IN_DRIVER(cuDeviceGetDefaultMemPool, memPool, device);
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t memPool, enum cudaMemPoolAttr attr, void *value)
{
	IN_DRIVER(cuMemPoolGetAttribute, memPool, (CUmemPool_attribute)attr, value);
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t memPool, enum cudaMemPoolAttr attr, void *value)
{
	IN_DRIVER(cuMemPoolSetAttribute, memPool, (CUmemPool_attribute)attr, value);
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t memPool, size_t minBytesToKeep)
{
	IN_DRIVER(cuMemPoolTrimTo, memPool, minBytesToKeep);
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned flags)
{
	IN_CONTEXT(cuMemHostAlloc, pHost, size, flags);
}

cudaError_t cudaMallocHost(void **ptr, size_t size)
{
	return cudaHostAlloc(ptr, size, 0);
}

cudaError_t cudaFreeHost(void *ptr)
{
	IN_CONTEXT(cuMemFreeHost, ptr);
}

cudaError_t cudaHostRegister(void *ptr, size_t size, unsigned flags)
{
	IN_CONTEXT(cuMemHostRegister, ptr, size, flags);
}

cudaError_t cudaHostUnregister(void *ptr)
{
	IN_CONTEXT(cuMemHostUnregister, ptr);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *ptr)
{
	CUresult result = runtime_start();
	unsigned type = cudaMemoryTypeUnregistered;
	int device = cudaInvalidDeviceId;

	/* The driver refuses an address that it does not know, and the runtime does not. */
	DRIVER(cuPointerGetAttribute)(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, ADDRESS(ptr));
	DRIVER(cuPointerGetAttribute)(&device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, ADDRESS(ptr));
	*attributes = (struct cudaPointerAttributes){
	    .type = type,
	    .device = device,
	    .devicePointer = type == cudaMemoryTypeUnregistered ? NULL : (void *)ptr,
	    .hostPointer = type == cudaMemoryTypeDevice ? NULL : (void *)ptr,
	};
	return runtime_note(result);
}

cudaError_t cudaMemcpy(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind UNUSED)
{
	IN_CONTEXT(cuMemcpy, ADDRESS(dst), ADDRESS(src), count);
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count,
                            enum cudaMemcpyKind kind UNUSED, cudaStream_t stream)
{
	IN_CONTEXT(cuMemcpyAsync, ADDRESS(dst), ADDRESS(src), count, stream);
}

cudaError_t cudaMemcpyPeerAsync(void *dst, int dstDevice UNUSED, const void *src,
                                int srcDevice UNUSED, size_t count, cudaStream_t stream)
{
	return cudaMemcpyAsync(dst, src, count, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy2DAsync(void *dst, size_t dpitch, const void *src, size_t spitch,
                              size_t width, size_t height, enum cudaMemcpyKind kind,
                              cudaStream_t stream)
{
	cudaError_t error = cudaSuccess;

	for (size_t row = 0; row < height && !error; row++)
		error = cudaMemcpyAsync((char *)dst + row * dpitch,
		                        (const char *)src + row * spitch, width, kind, stream);
	return error;
}

cudaError_t cudaMemset(void *devPtr, int value, size_t count)
{
	IN_CONTEXT(cuMemsetD8, ADDRESS(devPtr), (unsigned char)value, count);
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream)
{
	IN_CONTEXT(cuMemsetD8Async, ADDRESS(devPtr), (unsigned char)value, count, stream);
}
