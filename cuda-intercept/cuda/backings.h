/*
 * The memory behind cuMemCreate's handles, which lives until its last reference
 * and its last mapping have gone. Handles that we did not charge are ignored.
 */
#ifndef GPU_SHARED_BACKINGS_H
#define GPU_SHARED_BACKINGS_H

#include "cuda/budget.h"

/* A reference or some mappings, set aside while the driver is asked to drop them. */
struct hold;

void backing_add(CUmemGenericAllocationHandle handle, const struct charge *charge);
void backing_retain(CUmemGenericAllocationHandle handle);
void backing_map(CUmemGenericAllocationHandle handle, CUdeviceptr address, size_t bytes);

/* Each may return NULL. backing_settle must follow, and returns the driver's result. */
struct hold *backing_take_reference(CUmemGenericAllocationHandle handle);
struct hold *backing_take_mappings(CUdeviceptr address, size_t bytes);
CUresult backing_settle(struct hold *holds, CUresult result);

#endif
