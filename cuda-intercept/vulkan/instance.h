/* An instance shows only the NVIDIA cards of the share, each with the share's size. */
#ifndef GPU_SHARED_INSTANCE_H
#define GPU_SHARED_INSTANCE_H

#include "common/join.h"
#include "vulkan/types.h"

typedef VkResult list_groups(VkInstance, uint32_t *, VkPhysicalDeviceGroupProperties *);
typedef void describe_memory(VkPhysicalDevice, VkPhysicalDeviceMemoryProperties2 *);

struct instance {
	VkInstance handle;
	bool presents;

	pthread_mutex_t joining;
	enum answer answer; /* 0 until the first list of devices; set under joining */

	/* The next layer's. Those of Vulkan 1.1 are the extensions', where the program is older. */
	PFN_vkGetInstanceProcAddr find;
	void (*destroy)(VkInstance, const void *allocator);
	VkResult (*list_devices)(VkInstance, uint32_t *, VkPhysicalDevice *);
	list_groups *list_groups;
	void (*describe)(VkPhysicalDevice, VkPhysicalDeviceProperties *);
	void (*describe_2)(VkPhysicalDevice, VkPhysicalDeviceProperties2 *);
	void (*describe_memory)(VkPhysicalDevice, VkPhysicalDeviceMemoryProperties *);
	describe_memory *describe_memory_2;
};

/* Finds a device's place in the share. It is false for one that we leave alone. */
bool instance_find_gpu(const struct instance *instance, VkPhysicalDevice device, unsigned *gpu);

VkResult create_instance(const VkInstanceCreateInfo *info, const void *allocator, VkInstance *out);
void destroy_instance(VkInstance handle, const void *allocator);
VkResult list_devices(VkInstance handle, uint32_t *count, VkPhysicalDevice *out);
list_groups list_device_groups;
void describe_heaps(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties *out);
describe_memory describe_heaps_2;

#endif
