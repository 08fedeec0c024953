/*
 * The memory behind cuMemCreate's handles, which lives until its last reference
 * and its last mapping have gone. Handles that we did not charge are ignored.
 */
#ifndef GPU_SHARED_HANDLES_H
#define GPU_SHARED_HANDLES_H

#include "cuda/memory/account.h"

/* A reference or some mappings, set aside while the driver is asked to drop them. */
struct hold;

void handle_add(CUmemGenericAllocationHandle handle, const struct charge *charge);
void handle_retain(CUmemGenericAllocationHandle handle);
void handle_map(CUmemGenericAllocationHandle handle, CUdeviceptr address, size_t bytes);

/* Each may return NULL. handle_settle must follow, and returns the driver's result. */
struct hold *handle_take_reference(CUmemGenericAllocationHandle handle);
struct hold *handle_take_mappings(CUdeviceptr address, size_t bytes);
CUresult handle_settle(struct hold *holds, CUresult result);

#endif
