#include "vulkan/instance.h"

#include "page.h"
#include "vulkan/chain.h"
#include "vulkan/tenancy.h"

#include <stdio.h>
#include <stdlib.h>

#define NVIDIA 0x10de
#define MAX_DEVICES 64

struct devices {
	uint32_t count;
	VkPhysicalDevice list[MAX_DEVICES];
};

static bool enables(const VkInstanceCreateInfo *info, const char *extension)
{
	for (uint32_t i = 0; i < info->enabledExtensionCount; i++)
		if (strcmp(info->ppEnabledExtensionNames[i], extension) == 0)
			return true;
	return false;
}

/* Programs of Vulkan 1.0 call later functions too, and the loader lets them. */
static PFN_vkVoidFunction find_either(const struct instance *instance, const char *stem,
                                      const char *suffix)
{
	char name[64];

	(void)snprintf(name, sizeof(name), "%s%s", stem, suffix);
	return instance->find(instance->handle, name) ?: instance->find(instance->handle, stem);
}

static void find_next(struct instance *instance, const char *suffix)
{
#define FIND(field, stem, ending)                                                                  \
	instance->field = (__typeof__(instance->field))find_either(instance, stem, ending)
	FIND(destroy, "vkDestroyInstance", "");
	FIND(list_devices, "vkEnumeratePhysicalDevices", "");
	FIND(list_groups, "vkEnumeratePhysicalDeviceGroups", suffix);
	FIND(describe, "vkGetPhysicalDeviceProperties", "");
	FIND(describe_2, "vkGetPhysicalDeviceProperties2", suffix);
	FIND(describe_memory, "vkGetPhysicalDeviceMemoryProperties", "");
	FIND(describe_memory_2, "vkGetPhysicalDeviceMemoryProperties2", suffix);
}

VkResult create_instance(const VkInstanceCreateInfo *info, const void *allocator, VkInstance *out)
{
	/* In Vulkan 1.0 only these tell a device's UUID. */
	static const char *const needed[] = {"VK_KHR_get_physical_device_properties2",
	                                     "VK_KHR_external_memory_capabilities"};
	const VkLayerInstanceLink *link =
	    chain_take_link(info, VK_STRUCTURE_TYPE_LOADER_INSTANCE_CREATE_INFO);
	bool is_old =
	    !info->pApplicationInfo || info->pApplicationInfo->apiVersion < VK_API_VERSION_1_1;
	const char *extensions[info->enabledExtensionCount + COUNT_OF(needed)];
	VkInstanceCreateInfo wider = *info;

	if (!link)
		return VK_ERROR_INITIALIZATION_FAILED;
	for (uint32_t i = 0; i < info->enabledExtensionCount; i++)
		extensions[i] = info->ppEnabledExtensionNames[i];
	for (size_t i = 0; is_old && i < COUNT_OF(needed); i++)
		if (!enables(info, needed[i]))
			extensions[wider.enabledExtensionCount++] = needed[i];
	wider.ppEnabledExtensionNames = extensions;

	struct instance made = {.find = link->pfnNextGetInstanceProcAddr,
	                        .presents = enables(info, "VK_KHR_surface")};
	VkResult result = ((__typeof__(&create_instance))made.find(NULL, "vkCreateInstance"))(
	    &wider, allocator, out);

	if (result != VK_SUCCESS)
		return result;
	made.handle = *out;
	find_next(&made, is_old ? "KHR" : "");

	struct instance *instance = malloc(sizeof(*instance));

	if (instance && record_keep(*out, memcpy(instance, &made, sizeof(made))))
		return VK_SUCCESS;
	free(instance);
	made.destroy(*out, allocator);
	return VK_ERROR_OUT_OF_HOST_MEMORY;
}

void destroy_instance(VkInstance handle, const void *allocator)
{
	struct instance *instance = record_take(handle);

	instance->destroy(handle, allocator);
	free(instance);
}

/* Returns false for another maker's device. */
static bool identify(const struct instance *instance, VkPhysicalDevice device, uint8_t uuid[16])
{
	VkPhysicalDeviceIDProperties id = {.sType =
	                                       VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_ID_PROPERTIES};
	VkPhysicalDeviceProperties2 all = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2,
	                                   .pNext = &id};

	instance->describe(device, &all.properties);
	if (all.properties.vendorID != NVIDIA)
		return false;
	if (instance->describe_2)
		instance->describe_2(device, &all);
	memcpy(uuid, id.deviceUUID, sizeof(id.deviceUUID));
	return true;
}

bool instance_find_gpu(const struct instance *instance, VkPhysicalDevice device, unsigned *gpu)
{
	uint8_t uuid[16];

	return LOAD(instance->answer) == JOINED && identify(instance, device, uuid) &&
	       accounts->find_gpu(uuid, gpu);
}

static bool is_hidden(const struct instance *instance, VkPhysicalDevice device)
{
	uint8_t uuid[16];
	unsigned gpu;

	return instance->answer != NO_SHARE && identify(instance, device, uuid) &&
	       !instance_find_gpu(instance, device, &gpu);
}

static enum answer find_share(const struct instance *instance, const struct devices *all)
{
	uint8_t uuids[PAGE_MAX_GPUS][16];
	unsigned count = 0;

	for (uint32_t i = 0; i < all->count && count < PAGE_MAX_GPUS; i++)
		count += identify(instance, all->list[i], uuids[count]);
	return count ? tenancy_join(uuids, count, instance->presents) : NO_SHARE;
}

/* A program learns of a device only from a list, so the share is found before anything needs it. */
static VkResult list_all(struct instance *instance, struct devices *all)
{
	all->count = MAX_DEVICES;

	VkResult result = instance->list_devices(instance->handle, &all->count, all->list);

	pthread_mutex_lock(&instance->joining);
	if (result >= 0 && !instance->answer)
		STORE(instance->answer, find_share(instance, all));
	pthread_mutex_unlock(&instance->joining);
	return result < 0 ? result : VK_SUCCESS;
}

/* Ends a list for which the program has given room for `*count`, or has only asked for that. */
static VkResult end_list(uint32_t length, uint32_t *count, const void *out)
{
	if (out && length > *count)
		return VK_INCOMPLETE;
	*count = length;
	return VK_SUCCESS;
}

VkResult list_devices(VkInstance handle, uint32_t *count, VkPhysicalDevice *out)
{
	struct instance *instance = record_of(handle);
	struct devices all;
	uint32_t length = 0;
	VkResult result = list_all(instance, &all);

	if (result != VK_SUCCESS)
		return result;
	for (uint32_t i = 0; i < all.count; i++)
		if (!is_hidden(instance, all.list[i]) && length++ < (out ? *count : 0))
			out[length - 1] = all.list[i];
	return end_list(length, count, out);
}

static void put_group(VkPhysicalDeviceGroupProperties *out, VkPhysicalDeviceGroupProperties group)
{
	group.pNext = out->pNext;
	*out = group;
}

/* In a share each NVIDIA card is a group of its own, so that an allocation is on one card. */
VkResult list_device_groups(VkInstance handle, uint32_t *count,
                            VkPhysicalDeviceGroupProperties *out)
{
	struct instance *instance = record_of(handle);
	VkPhysicalDeviceGroupProperties groups[MAX_DEVICES];
	struct devices all;
	uint32_t length = 0, found = MAX_DEVICES, room = out ? *count : 0;
	uint8_t uuid[16];
	VkResult result = list_all(instance, &all);

	if (result != VK_SUCCESS)
		return result;
	if (instance->answer == NO_SHARE)
		return instance->list_groups(handle, count, out);
	for (uint32_t i = 0; i < found; i++)
		groups[i] = (VkPhysicalDeviceGroupProperties){
		    .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_GROUP_PROPERTIES};
	if ((result = instance->list_groups(handle, &found, groups)) < 0)
		return result;
	for (const VkPhysicalDeviceGroupProperties *group = groups; group < groups + found;
	     group++) {
		if (!identify(instance, group->physicalDevices[0], uuid)) {
			if (length++ < room)
				put_group(&out[length - 1], *group);
			continue;
		}
		for (uint32_t i = 0; i < group->physicalDeviceCount; i++)
			if (!is_hidden(instance, group->physicalDevices[i]) && length++ < room)
				put_group(&out[length - 1],
				          (VkPhysicalDeviceGroupProperties){
					      .sType = group->sType,
					      .physicalDeviceCount = 1,
					      .physicalDevices = {group->physicalDevices[i]}});
	}
	return end_list(length, count, out);
}

/*
 * A card without a resizable BAR has a second, small heap, which is a window on the first. Programs
 * add the heaps' budgets up, so all that the share has left is in the first.
 */
static void show_share(const struct instance *instance, VkPhysicalDevice device,
                       VkPhysicalDeviceMemoryProperties *memory,
                       VkPhysicalDeviceMemoryBudgetPropertiesEXT *budget)
{
	bool is_first = true;
	unsigned gpu;

	if (!instance_find_gpu(instance, device, &gpu))
		return;
	for (uint32_t i = 0; i < memory->memoryHeapCount; i++) {
		VkMemoryHeap *heap = &memory->memoryHeaps[i];

		if (!(heap->flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT))
			continue;
		heap->size = least(heap->size, accounts->total(gpu));
		if (!budget)
			continue;

		/* A budget holds what this process uses already, and is never 0. */
		uint64_t used = least(budget->heapUsage[i], heap->size);
		uint64_t card_free = minus(budget->heapBudget[i], budget->heapUsage[i]);
		uint64_t left = is_first ? accounts->free(gpu, card_free) : 0;

		budget->heapUsage[i] = used;
		budget->heapBudget[i] = most(least(used + left, heap->size), 1);
		is_first = false;
	}
}

void describe_heaps(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties *out)
{
	const struct instance *instance = record_of(device);

	instance->describe_memory(device, out);
	show_share(instance, device, out, NULL);
}

void describe_heaps_2(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties2 *out)
{
	const struct instance *instance = record_of(device);

	instance->describe_memory_2(device, out);
	show_share(instance, device, &out->memoryProperties,
	           chain_find(out, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT));
}
