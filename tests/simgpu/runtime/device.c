/* What devices say about themselves. */
#include "runtime.h"

cudaError_t cudaGetDeviceCount(int *count)
{
	*count = 0;
	IN_DRIVER(cuDeviceGetCount, count);
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attr, int device)
{
	IN_DRIVER(cuDeviceGetAttribute, value, (CUdevice_attribute)attr, device);
}

cudaError_t cudaDeviceGetPCIBusId(char *pciBusId, int len, int device)
{
	IN_DRIVER(cuDeviceGetPCIBusId, pciBusId, len, device);
}

cudaError_t cudaDeviceCanAccessPeer(int *canAccessPeer, int device, int peerDevice)
{
	IN_DRIVER(cuDeviceCanAccessPeer, canAccessPeer, device, peerDevice);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *leastPriority, int *greatestPriority)
{
	IN_CONTEXT(cuCtxGetStreamPriorityRange, leastPriority, greatestPriority);
}

cudaError_t cudaDeviceSynchronize(void)
{
	return runtime_note(runtime_enter() ?: DRIVER(cuCtxSynchronize)());
}

static int attribute(int device, CUdevice_attribute which)
{
	int value = 0;

	DRIVER(cuDeviceGetAttribute)(&value, which, device);
	return value;
}

/* The total is asked for once. That is the harder case for a cap that changes later. */
static CUresult total_of(int device, size_t *total)
{
	static size_t kept[16];
	size_t *known = &kept[(unsigned)device % 16];
	CUresult result = *known ? CUDA_SUCCESS : DRIVER(cuDeviceTotalMem)(known, device);

	*total = *known;
	return result;
}

#define GET(name) attribute(device, CU_DEVICE_ATTRIBUTE_##name)

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device)
{
	CUresult result = runtime_start();

	if (result != CUDA_SUCCESS)
		return runtime_note(result);
	*prop = (struct cudaDeviceProp){
	    .major = GET(COMPUTE_CAPABILITY_MAJOR),
	    .minor = GET(COMPUTE_CAPABILITY_MINOR),
	    .multiProcessorCount = GET(MULTIPROCESSOR_COUNT),
	    .warpSize = GET(WARP_SIZE),
	    .clockRate = GET(CLOCK_RATE),
	    .l2CacheSize = GET(L2_CACHE_SIZE),
	    .maxThreadsPerBlock = GET(MAX_THREADS_PER_BLOCK),
	    .maxThreadsPerMultiProcessor = GET(MAX_THREADS_PER_MULTIPROCESSOR),
	    .maxBlocksPerMultiProcessor = GET(MAX_BLOCKS_PER_MULTIPROCESSOR),
	    .maxThreadsDim = {GET(MAX_BLOCK_DIM_X), GET(MAX_BLOCK_DIM_Y), GET(MAX_BLOCK_DIM_Z)},
	    .maxGridSize = {GET(MAX_GRID_DIM_X), GET(MAX_GRID_DIM_Y), GET(MAX_GRID_DIM_Z)},
	    .regsPerBlock = GET(MAX_REGISTERS_PER_BLOCK),
	    .regsPerMultiprocessor = GET(MAX_REGISTERS_PER_MULTIPROCESSOR),
	    .sharedMemPerBlock = GET(MAX_SHARED_MEMORY_PER_BLOCK),
	    .sharedMemPerBlockOptin = GET(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
	    .sharedMemPerMultiprocessor = GET(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
	    .pciDomainID = GET(PCI_DOMAIN_ID),
	    .pciBusID = GET(PCI_BUS_ID),
	    .pciDeviceID = GET(PCI_DEVICE_ID),
	    .unifiedAddressing = GET(UNIFIED_ADDRESSING),
	    .managedMemory = GET(MANAGED_MEMORY),
	    .cooperativeLaunch = GET(COOPERATIVE_LAUNCH),
	    .memoryPoolsSupported = GET(MEMORY_POOLS_SUPPORTED),
	};
	result = DRIVER(cuDeviceGetName)(prop->name, sizeof(prop->name), device);
	result = result ?: DRIVER(cuDeviceGetUuid)(&prop->uuid, device);
	return runtime_note(result ?: total_of(device, &prop->totalGlobalMem));
}
