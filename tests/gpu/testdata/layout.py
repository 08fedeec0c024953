"""Prints C that compiles only if the checks' declarations agree with NVIDIA's headers."""

import ctypes

from harness import cuda, nvml

CONSTANTS = {
    "CUDA_ERROR_INVALID_VALUE": cuda.INVALID_VALUE,
    "CUDA_ERROR_OUT_OF_MEMORY": cuda.OUT_OF_MEMORY,
    "CUDA_ERROR_NOT_SUPPORTED": cuda.NOT_SUPPORTED,
    "CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY": cuda.HAS_MANAGED_MEMORY,
    "CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH": cuda.HAS_COOPERATIVE_LAUNCH,
    "CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED": cuda.HAS_VIRTUAL_MEMORY,
    "CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED": cuda.HAS_FILE_HANDLES,
    "CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED": cuda.HAS_POOLS,
    "CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED": (
        cuda.HAS_HOST_VIRTUAL_MEMORY
    ),
    "CU_MEM_LOCATION_TYPE_DEVICE": cuda.ON_DEVICE,
    "CU_MEM_LOCATION_TYPE_HOST_NUMA": cuda.ON_HOST_NODE,
    "CU_MEM_ALLOCATION_TYPE_PINNED": cuda.PINNED,
    "CU_MEM_ALLOCATION_TYPE_MANAGED": cuda.MANAGED,
    "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR": cuda.FILE_HANDLE,
    "CU_MEM_ACCESS_FLAGS_PROT_READWRITE": cuda.READ_WRITE,
    "CU_MEM_ATTACH_GLOBAL": cuda.ATTACH_GLOBAL,
    "CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS": cuda.LAZY_PEER_ACCESS,
    "CU_STREAM_NON_BLOCKING": cuda.STREAM_NON_BLOCKING,
    "CU_STREAM_CAPTURE_MODE_GLOBAL": cuda.CAPTURE_GLOBAL,
    "CU_MEMPOOL_ATTR_RELEASE_THRESHOLD": cuda.POOL_RELEASE_THRESHOLD,
    "CU_LIMIT_STACK_SIZE": cuda.LIMIT_STACK_SIZE,
    "CU_LIMIT_MALLOC_HEAP_SIZE": cuda.LIMIT_HEAP_SIZE,
    "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT": cuda.MULTIPROCESSORS,
    "CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR": cuda.THREADS_PER_MULTIPROCESSOR,
    "CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT": cuda.ON_CURRENT_HOST_NODE,
    "CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES": cuda.LOCAL_SIZE,
    "CU_DEV_RESOURCE_TYPE_SM": cuda.RESOURCE_MULTIPROCESSORS,
    "CU_GREEN_CTX_DEFAULT_STREAM": cuda.GREEN_DEFAULT_STREAM,
    "NVML_ERROR_NOT_SUPPORTED": nvml.NOT_SUPPORTED,
    "NVML_COMPUTEMODE_EXCLUSIVE_PROCESS": nvml.EXCLUSIVE_PROCESS,
    "NVML_FI_DEV_GET_GPU_RECOVERY_ACTION": nvml.RECOVERY_ACTION,
    "nvmlEventTypeXidCriticalError": nvml.XID_EVENTS,
    "CU_AD_FORMAT_FLOAT": cuda.FORMAT_FLOAT,
    "NVML_GPU_INSTANCE_PROFILE_COUNT": nvml.MIG_PROFILES,
}

# Each structure, with NVIDIA's name for it and for the first member of each of our fields.
STRUCTURES: dict[type[ctypes.Structure], str] = {
    cuda.Location: "CUmemLocation type id",
    cuda.AllocationProperties: (
        "CUmemAllocationProp type requestedHandleTypes location win32HandleMetaData"
    ),
    cuda.PoolProperties: "CUmemPoolProps allocType handleTypes location win32SecurityAttributes",
    cuda.Access: "CUmemAccessDesc location flags",
    cuda.AllocationNode: (
        "CUDA_MEM_ALLOC_NODE_PARAMS poolProps accessDescs accessDescCount bytesize dptr"
    ),
    cuda.Array2D: "CUDA_ARRAY_DESCRIPTOR Width Height Format NumChannels",
    cuda.Array3D: "CUDA_ARRAY3D_DESCRIPTOR Width Height Depth Format NumChannels Flags",
    cuda.LaunchConfig: "CUlaunchConfig gridDimX blockDimX sharedMemBytes hStream attrs numAttrs",
    cuda.IpcHandle: "CUipcMemHandle reserved",
    cuda.Resource: "CUdevResource type _internal_padding sm.smCount sm.minSmPartitionSize",
    nvml.Field: "nvmlFieldValue_t fieldId scopeId timestamp valueType nvmlReturn value",
    nvml.CgroupLimits: "nvmlGetMemoryLimits_v1_t nameSpace softLimit hardLimit currentUsed",
    nvml.Memory: "nvmlMemory_t total free used",
    nvml.MemoryV2: "nvmlMemory_v2_t version total reserved free used",
    nvml.Process: "nvmlProcessInfo_t pid usedGpuMemory gpuInstanceId",
    nvml.MigProfile: (
        "nvmlGpuInstanceProfileInfo_t id isP2pSupported sliceCount instanceCount memorySizeMB"
    ),
    nvml.MigPlacement: "nvmlGpuInstancePlacement_t start size",
}

facts = dict(CONSTANTS)
for structure, names in STRUCTURES.items():
    name, *members = names.split()
    facts[f"sizeof({name})"] = ctypes.sizeof(structure)
    for member, field in zip(members, structure._fields_, strict=True):
        facts[f"offsetof({name}, {member})"] = getattr(structure, field[0]).offset

print("#include <stddef.h>\n#include <cuda.h>\n#include <nvml.h>")
for expression, value in facts.items():
    print(f'_Static_assert({expression} == {value}, "{expression}");')
