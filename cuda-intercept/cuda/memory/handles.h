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

/* Records what the program has been told is the device's total. */
void handles_note_total(unsigned gpu, uint64_t total);

/*
 * An allocator may create all the pieces of a buffer and then map them, in a range that it has
 * sized by the device's total. PyTorch's crashes if they outgrow that, which only a cap that was
 * raised afterwards would allow. So this gives the first total if `bytes` more would, and otherwise
 * 0.
 */
uint64_t handles_outgrow_total(unsigned gpu, uint64_t bytes);

/* Each may return NULL. handle_settle must follow, and returns the driver's result. */
struct hold *handle_take_reference(CUmemGenericAllocationHandle handle);
struct hold *handle_take_mappings(CUdeviceptr address, size_t bytes);
CUresult handle_settle(struct hold *holds, CUresult result);

#endif
