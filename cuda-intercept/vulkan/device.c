#include "vulkan/device.h"

#include "common/lock.h"
#include "common/table.h"
#include "vulkan/chain.h"
#include "vulkan/instance.h"
#include "vulkan/tenancy.h"

#include <stdlib.h>

/* The driver may round up further. The limiter measures that. */
#define GRAIN (4 * KIB)

struct device {
	/* A bit for each type of memory that is on the card, if that is in the share. */
	uint32_t charged_types;
	unsigned gpu;
	unsigned forks;

	struct lock lock;
	struct table sizes; /* by handle; guarded by lock */

	/* The next layer's. */
	PFN_vkGetDeviceProcAddr find;
	void (*destroy)(VkDevice, const void *allocator);
	VkResult (*allocate)(VkDevice, const VkMemoryAllocateInfo *, const void *allocator,
	                     VkDeviceMemory *);
	void (*free)(VkDevice, VkDeviceMemory, const void *allocator);
};

/* A forked child may free what it has inherited as it exits, and none of that is in its account. */
static unsigned forks;

AFTER_FORK(count_fork)
{
	forks++;
}

static uint32_t types_on_card(const struct instance *instance, VkPhysicalDevice physical)
{
	VkPhysicalDeviceMemoryProperties memory;
	uint32_t types = 0;

	instance->describe_memory(physical, &memory);
	for (uint32_t i = 0; i < memory.memoryTypeCount; i++)
		if (memory.memoryHeaps[memory.memoryTypes[i].heapIndex].flags &
		    VK_MEMORY_HEAP_DEVICE_LOCAL_BIT)
			types |= UINT32_C(1) << i;
	return types;
}

static VkResult adopt(struct device *made, VkDevice handle, const void *allocator)
{
	struct device *device = malloc(sizeof(*device));

	made->destroy = (__typeof__(made->destroy))made->find(handle, "vkDestroyDevice");
	made->allocate = (__typeof__(made->allocate))made->find(handle, "vkAllocateMemory");
	made->free = (__typeof__(made->free))made->find(handle, "vkFreeMemory");
	if (device && record_keep(handle, memcpy(device, made, sizeof(*made))))
		return VK_SUCCESS;
	free(device);
	made->destroy(handle, allocator);
	return VK_ERROR_OUT_OF_HOST_MEMORY;
}

VkResult create_device(VkPhysicalDevice physical, const void *info, const void *allocator,
                       VkDevice *out)
{
	const struct instance *instance = record_of(physical);
	const VkLayerDeviceLink *link =
	    chain_take_link(info, VK_STRUCTURE_TYPE_LOADER_DEVICE_CREATE_INFO);

	if (!link)
		return VK_ERROR_INITIALIZATION_FAILED;

	struct device made = {.find = link->pfnNextGetDeviceProcAddr, .forks = forks};
	bool in_share = instance_find_gpu(instance, physical, &made.gpu);

	if (in_share && !accounts->reserve_device(made.gpu))
		return VK_ERROR_OUT_OF_DEVICE_MEMORY;
	made.charged_types = in_share ? types_on_card(instance, physical) : 0;

	VkResult result = ((__typeof__(&create_device))link->pfnNextGetInstanceProcAddr(
	    instance->handle, "vkCreateDevice"))(physical, info, allocator, out);

	if (result == VK_SUCCESS)
		result = adopt(&made, *out, allocator);
	if (in_share)
		accounts->settle_device(made.gpu, result == VK_SUCCESS);
	return result;
}

/* Memory that another has exported is charged to that one, and the host's is free. */
static bool imports(const VkMemoryAllocateInfo *info)
{
	const VkImportMemoryFdInfoKHR *fd =
	    chain_find(info, VK_STRUCTURE_TYPE_IMPORT_MEMORY_FD_INFO_KHR);
	const VkImportMemoryFdInfoKHR *pointer =
	    chain_find(info, VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT);

	return (fd && fd->handleType) || (pointer && pointer->handleType);
}

static VkResult allocate(VkDevice handle, const VkMemoryAllocateInfo *info, const void *allocator,
                         VkDeviceMemory *out)
{
	struct device *device = record_of(handle);
	uint64_t bytes = round_up(info->allocationSize, GRAIN);

	if (!(device->charged_types >> (info->memoryTypeIndex % 32) & 1) || imports(info))
		return device->allocate(handle, info, allocator, out);
	if (!accounts->reserve(device->gpu, bytes))
		return VK_ERROR_OUT_OF_DEVICE_MEMORY;

	VkResult result = device->allocate(handle, info, allocator, out);

	accounts->settle(device->gpu, bytes, result == VK_SUCCESS);
	if (result == VK_SUCCESS) {
		lock(&device->lock);
		table_put(&device->sizes, (uintptr_t)*out, (union value){bytes});
		unlock(&device->lock);
	}
	return result;
}

/* The entry goes first, as another thread may be given the same handle at once. */
static void deallocate(VkDevice handle, VkDeviceMemory memory, const void *allocator)
{
	struct device *device = record_of(handle);
	uint64_t bytes = 0;

	if (memory && device->forks == forks) {
		lock(&device->lock);
		bytes = table_take(&device->sizes, (uintptr_t)memory).word;
		unlock(&device->lock);
	}
	device->free(handle, memory, allocator);
	if (bytes)
		accounts->release(device->gpu, bytes);
}

static bool add_up(uint64_t key __attribute__((unused)), union value size, void *sum)
{
	*(uint64_t *)sum += size.word;
	return true;
}

static void destroy_device(VkDevice handle, const void *allocator)
{
	if (!handle)
		return;

	struct device *device = record_take(handle);
	uint64_t unfreed = 0;

	device->destroy(handle, allocator);
	table_sweep(&device->sizes, add_up, &unfreed);
	if (unfreed && device->forks == forks)
		accounts->release(device->gpu, unfreed);
	free(device->sizes.cells);
	free(device);
}

PFN_vkVoidFunction find_in_device(VkDevice handle, const char *name)
{
	const struct device *device = record_of(handle);

	if (strcmp(name, "vkGetDeviceProcAddr") == 0)
		return (PFN_vkVoidFunction)find_in_device;
	if (strcmp(name, "vkDestroyDevice") == 0)
		return (PFN_vkVoidFunction)destroy_device;
	if (device->charged_types && strcmp(name, "vkAllocateMemory") == 0)
		return (PFN_vkVoidFunction)allocate;
	if (device->charged_types && strcmp(name, "vkFreeMemory") == 0)
		return (PFN_vkVoidFunction)deallocate;
	return device->find(handle, name);
}
