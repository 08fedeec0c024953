/*
 * Virtual memory management. It needs no context: the properties name the device.
 * Only the process that creates memory is charged for it.
 */
#include "cuda/driver/devices.h"
#include "cuda/memory/budget.h"
#include "cuda/memory/handles.h"
#include "cuda/memory/refusal.h"

CUresult cuMemCreate(CUmemGenericAllocationHandle *out, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags)
{
	struct charge charge = {0};

	if (!properties || location_is_host(properties->location))
		return driver.cuMemCreate(out, bytes, properties, flags);

	CUresult result = location_admit(properties->location, &charge.gpu);

	if (result != CUDA_SUCCESS)
		return result;

	uint64_t total = handles_outgrow_total(charge.gpu, bytes);

	result = total ? refuse_past_total(charge.gpu, total) : budget_reserve(&charge, bytes);
	if (result != CUDA_SUCCESS)
		return result;
	result = driver.cuMemCreate(out, bytes, properties, flags);
	budget_settle(&charge, result == CUDA_SUCCESS ? bytes : 0);
	if (result == CUDA_SUCCESS)
		handle_add(*out, &charge);
	return result;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *out, void *address)
{
	CUresult result = driver.cuMemRetainAllocationHandle(out, address);

	if (result == CUDA_SUCCESS)
		handle_retain(*out);
	return result;
}

/* A process that imports its own memory may be given the handle that it already has. */
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *out, void *shareable,
                                        CUmemAllocationHandleType type)
{
	CUresult result = driver.cuMemImportFromShareableHandle(out, shareable, type);

	if (result == CUDA_SUCCESS)
		handle_retain(*out);
	return result;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags)
{
	CUresult result = driver.cuMemMap(address, bytes, offset, handle, flags);

	if (result == CUDA_SUCCESS)
		handle_map(handle, address, bytes);
	return result;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
	struct hold *reference = handle_take_reference(handle);

	return handle_settle(reference, driver.cuMemRelease(handle));
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes)
{
	struct hold *mappings = handle_take_mappings(address, bytes);

	return handle_settle(mappings, driver.cuMemUnmap(address, bytes));
}
