/* The way into the Vulkan layer. The loader finds it by a manifest, which internal/layout writes.
 */
#include "common/loader.h"
#include "vulkan/chain.h"
#include "vulkan/device.h"
#include "vulkan/instance.h"

#define HOOK(name, hook)                                                                           \
	{                                                                                          \
		name, (PFN_vkVoidFunction)(hook)                                                   \
	}

static PFN_vkVoidFunction find_in_instance(VkInstance handle, const char *name);

static const struct hook {
	const char *name;
	PFN_vkVoidFunction function;
} hooks[] = {
    HOOK("vkCreateInstance", create_instance),
    HOOK("vkGetInstanceProcAddr", find_in_instance),
    HOOK("vkGetDeviceProcAddr", find_in_device),
    HOOK("vkCreateDevice", create_device),
    HOOK("vkDestroyInstance", destroy_instance),
    HOOK("vkEnumeratePhysicalDevices", list_devices),
    HOOK("vkEnumeratePhysicalDeviceGroups", list_device_groups),
    HOOK("vkEnumeratePhysicalDeviceGroupsKHR", list_device_groups),
    HOOK("vkGetPhysicalDeviceMemoryProperties", describe_heaps),
    HOOK("vkGetPhysicalDeviceMemoryProperties2", describe_heaps_2),
    HOOK("vkGetPhysicalDeviceMemoryProperties2KHR", describe_heaps_2),
};

/* A function that the next layer lacks must stay missing. */
static PFN_vkVoidFunction find_in_instance(VkInstance handle, const char *name)
{
	const struct instance *instance = handle ? record_of(handle) : NULL;
	PFN_vkVoidFunction next = instance ? instance->find(handle, name) : NULL;

	for (const struct hook *hook = hooks; hook < hooks + COUNT_OF(hooks); hook++)
		if (strcmp(name, hook->name) == 0 && (next || !instance))
			return hook->function;
	return next;
}

EXPORT VkResult vkNegotiateLoaderLayerInterfaceVersion(VkNegotiateLayerInterface *interface)
{
	const uint32_t version = 2;

	if (interface->loaderLayerInterfaceVersion < version)
		return VK_ERROR_INITIALIZATION_FAILED;
	interface->loaderLayerInterfaceVersion = version;
	interface->pfnGetInstanceProcAddr = find_in_instance;
	interface->pfnGetDeviceProcAddr = find_in_device;
	interface->pfnGetPhysicalDeviceProcAddr = NULL;
	return VK_SUCCESS;
}
