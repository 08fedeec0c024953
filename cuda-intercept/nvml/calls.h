/* The functions of NVML that we hook or call. A test compares them with NVIDIA's header. */
#ifndef GPU_SHARED_NVML_CALLS_H
#define GPU_SHARED_NVML_CALLS_H

/* clang-format off */
#define HOOKED(X) \
	X(nvmlDeviceGetMemoryInfo, nvmlDevice_t, nvmlMemory_t *) \
	X(nvmlDeviceGetMemoryInfo_v2, nvmlDevice_t, nvmlMemory_v2_t *) \
	X(nvmlDeviceGetComputeRunningProcesses, nvmlDevice_t, unsigned int *, nvmlProcessInfo_v1_t *) \
	X(nvmlDeviceGetComputeRunningProcesses_v2, nvmlDevice_t, unsigned int *, nvmlProcessInfo_v2_t *) \
	X(nvmlDeviceGetComputeRunningProcesses_v3, nvmlDevice_t, unsigned int *, nvmlProcessInfo_v2_t *) \
	X(nvmlDeviceGetGraphicsRunningProcesses, nvmlDevice_t, unsigned int *, nvmlProcessInfo_v1_t *) \
	X(nvmlDeviceGetGraphicsRunningProcesses_v2, nvmlDevice_t, unsigned int *, nvmlProcessInfo_v2_t *) \
	X(nvmlDeviceGetGraphicsRunningProcesses_v3, nvmlDevice_t, unsigned int *, nvmlProcessInfo_v2_t *) \
	X(nvmlDeviceGetMPSComputeRunningProcesses, nvmlDevice_t, unsigned int *, nvmlProcessInfo_v1_t *) \
	X(nvmlDeviceGetMPSComputeRunningProcesses_v2, nvmlDevice_t, unsigned int *, nvmlProcessInfo_v2_t *) \
	X(nvmlDeviceGetMPSComputeRunningProcesses_v3, nvmlDevice_t, unsigned int *, nvmlProcessInfo_v2_t *) \
	X(nvmlDeviceGetRunningProcessDetailList, nvmlDevice_t, nvmlProcessDetailList_v1_t *) \
	X(nvmlDeviceGetProcessUtilization, nvmlDevice_t, nvmlProcessUtilizationSample_t *, unsigned int *, unsigned long long) \
	X(nvmlDeviceGetProcessesUtilizationInfo, nvmlDevice_t, nvmlProcessesUtilizationInfo_v1_t *) \
	X(nvmlDeviceGetUtilizationRates, nvmlDevice_t, nvmlUtilization_t *)

#define CALLED(X) \
	X(nvmlDeviceGetUUID, nvmlDevice_t, char *, unsigned int) \
	X(nvmlSystemGetDriverVersion, char *, unsigned int)
/* clang-format on */

#endif
