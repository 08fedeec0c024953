/* From CUDA's ordinals to the share's GPUs, by UUID. */
#ifndef GPU_SHARED_DEVICES_H
#define GPU_SHARED_DEVICES_H

#include "cuda/driver.h"

/* Returns CUDA_ERROR_NOT_PERMITTED for a device outside the share. */
CUresult device_find(CUdevice device, unsigned *gpu);

/* The same for a device that is about to be used: one outside the share is reported. */
CUresult device_admit(CUdevice device, unsigned *gpu);

/* The ordinal by which a GPU has been found. */
CUdevice device_of(unsigned gpu);

CUresult device_of_stream(CUstream stream, CUdevice *device);

#endif
