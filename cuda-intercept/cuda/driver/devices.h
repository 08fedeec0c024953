/* From CUDA's ordinals to the share's GPUs, by UUID. */
#ifndef GPU_SHARED_DEVICES_H
#define GPU_SHARED_DEVICES_H

#include "cuda/driver/driver.h"

/* Returns CUDA_ERROR_NOT_PERMITTED for a device outside the share. */
CUresult device_find(CUdevice device, unsigned *gpu);

/* The same for a device that is about to be used: one outside the share is reported. */
CUresult device_admit(CUdevice device, unsigned *gpu);

/* The ordinal by which a GPU has been found. */
CUdevice device_of(unsigned gpu);

bool primary_is_active(unsigned gpu);

/* For a green context's stream this gives the primary context, and sets `green`, if given. */
CUresult context_of_stream(CUstream stream, CUcontext *context, bool *green);

bool location_is_host(CUmemLocation location);

/* The device that a location names, or -1 if it names none in a way that we know. */
CUdevice device_at(CUmemLocation location);

/* device_admit for a location off the host. One that names no device means the current one. */
CUresult location_admit(CUmemLocation location, unsigned *gpu);

CUresult device_of_stream(CUstream stream, CUdevice *device);

#endif
