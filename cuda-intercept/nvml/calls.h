/* The functions of NVML that we hook or call. A test compares them with NVIDIA's header. */
#ifndef GPU_SHARED_NVML_CALLS_H
#define GPU_SHARED_NVML_CALLS_H

/* clang-format off */
#define HOOKED(X) \
	X(nvmlDeviceGetMemoryInfo, nvmlDevice_t, nvmlMemory_t *) \
	X(nvmlDeviceGetMemoryInfo_v2, nvmlDevice_t, nvmlMemory_v2_t *) \
	X(nvmlDeviceGetUtilizationRates, nvmlDevice_t, nvmlUtilization_t *)

#define CALLED(X) \
	X(nvmlDeviceGetProcessUtilization, nvmlDevice_t, nvmlProcessUtilizationSample_t *, unsigned int *, unsigned long long) \
	X(nvmlDeviceGetUUID, nvmlDevice_t, char *, unsigned int) \
	X(nvmlSystemGetDriverVersion, char *, unsigned int)
/* clang-format on */

#endif
