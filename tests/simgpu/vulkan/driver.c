/*
 * A Vulkan driver for the simulated cards. Each is an instance of Mesa's software driver, which
 * computes true results, with the card's identity and NVIDIA's heaps. Its memory is taken from the
 * card. An import takes none, and does not share the exporter's bytes.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <vulkan/vk_icd.h>

#include "../link/graphics.h"

#define EXPORT __attribute__((visibility("default")))
#define NEXT(name) ((PFN_##name)find_next(any_instance, #name))

enum { MAX_CARDS = 16, MAX_OBJECTS = 1024, NVIDIA = 0x10de };

/* What a device takes for itself, and the window through which the host sees the card. */
static const uint64_t device_cost = 38 << 20, window = 246 << 20;

enum { CARD_HEAP, HOST_HEAP, WINDOW_HEAP, HEAPS };

static const struct graphics *graphics;
static PFN_vkGetInstanceProcAddr find_next;
static PFN_vkGetDeviceProcAddr find_next_in_device;
static PFN_vkAllocateMemory next_allocate;
static PFN_vkFreeMemory next_free;
static VkInstance any_instance;

/* A physical device and its instance, a device, or an allocation. */
static struct object {
	void *handle, *owner, *inner;
	int card;
	uint64_t bytes;
} objects[MAX_OBJECTS];

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static struct object *object_of(const void *handle)
{
	struct object *object = objects;

	while (object->handle != handle)
		if (++object == objects + MAX_OBJECTS)
			return NULL;
	return object;
}

static void remember(struct object object)
{
	pthread_mutex_lock(&mutex);
	struct object *place = object_of(NULL);

	if (!place)
		abort();
	*place = object;
	pthread_mutex_unlock(&mutex);
}

static void forget(struct object *object)
{
	if (object->bytes)
		graphics->give(object->card, object->bytes);
	pthread_mutex_lock(&mutex);
	*object = (struct object){0};
	pthread_mutex_unlock(&mutex);
}

static void *in_chain(const void *head, VkStructureType type)
{
	VkBaseOutStructure *next = ((const VkBaseOutStructure *)head)->pNext;

	while (next && next->sType != type)
		next = next->pNext;
	return next;
}

static struct card_facts facts_of(VkPhysicalDevice device)
{
	struct card_facts facts = {0};

	graphics->describe(object_of(device)->card, &facts);
	return facts;
}

static VkResult create_instance(const VkInstanceCreateInfo *info,
                                const VkAllocationCallbacks *allocator, VkInstance *out)
{
	PFN_vkCreateInstance create = (PFN_vkCreateInstance)find_next(NULL, "vkCreateInstance");
	VkResult result = create(info, allocator, out);
	struct card_facts facts;

	/* Functions are the same for each instance, and this one is never destroyed. */
	if (result == VK_SUCCESS && !any_instance)
		result = create(
		    &(VkInstanceCreateInfo){
			.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
			.pApplicationInfo =
			    &(VkApplicationInfo){.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
		                                 .apiVersion = VK_API_VERSION_1_4}},
		    NULL, &any_instance);
	for (int card = 0; card < MAX_CARDS && result == VK_SUCCESS; card++) {
		VkInstance inner;
		VkPhysicalDevice device;

		if (!graphics->describe(card, &facts) ||
		    (result = create(info, allocator, &inner)) != VK_SUCCESS)
			continue;
		result = NEXT(vkEnumeratePhysicalDevices)(inner, &(uint32_t){1}, &device);
		remember((struct object){device, *out, inner, card, 0});
	}
	return result;
}

static void destroy_instance(VkInstance instance, const VkAllocationCallbacks *allocator)
{
	for (struct object *each = objects; each < objects + MAX_OBJECTS; each++) {
		if (each->owner == instance) {
			NEXT(vkDestroyInstance)(each->inner, allocator);
			forget(each);
		}
	}
	NEXT(vkDestroyInstance)(instance, allocator);
}

static VkResult list_devices(VkInstance instance, uint32_t *count, VkPhysicalDevice *out)
{
	uint32_t length = 0;

	for (const struct object *each = objects; each < objects + MAX_OBJECTS; each++)
		if (each->owner == instance && length++ < (out ? *count : 0))
			out[length - 1] = each->handle;
	if (out && length > *count)
		return VK_INCOMPLETE;
	*count = length;
	return VK_SUCCESS;
}

/* All the cards are one group, as under SLI. */
static VkResult list_groups(VkInstance instance, uint32_t *count,
                            VkPhysicalDeviceGroupProperties *out)
{
	uint32_t cards;

	list_devices(instance, &cards, NULL);
	if (out && cards && !*count)
		return VK_INCOMPLETE;
	*count = cards > 0;
	if (!out || !cards)
		return VK_SUCCESS;
	out->physicalDeviceCount = cards;
	out->subsetAllocation = VK_FALSE;
	return list_devices(instance, &cards, out->physicalDevices);
}

static void describe(VkPhysicalDevice device, VkPhysicalDeviceProperties *out)
{
	struct card_facts facts = facts_of(device);

	NEXT(vkGetPhysicalDeviceProperties)(device, out);
	out->vendorID = NVIDIA;
	out->deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
	memcpy(out->deviceName, facts.name, sizeof(facts.name));
}

static void describe_2(VkPhysicalDevice device, VkPhysicalDeviceProperties2 *out)
{
	VkPhysicalDeviceIDProperties *id =
	    in_chain(out, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_ID_PROPERTIES);
	VkPhysicalDeviceVulkan11Properties *all =
	    in_chain(out, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES);
	struct card_facts facts = facts_of(device);

	NEXT(vkGetPhysicalDeviceProperties2)(device, out);
	describe(device, &out->properties);
	if (id)
		memcpy(id->deviceUUID, facts.uuid, VK_UUID_SIZE);
	if (all)
		memcpy(all->deviceUUID, facts.uuid, VK_UUID_SIZE);
}

/* Each heap has one type of memory, with the same index. */
static void describe_memory(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties *out)
{
	const uint32_t local = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,
		       mapped = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT |
	                        VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;

	*out = (VkPhysicalDeviceMemoryProperties){
	    HEAPS,
	    {{local, CARD_HEAP},
	     {mapped | VK_MEMORY_PROPERTY_HOST_CACHED_BIT, HOST_HEAP},
	     {local | mapped, WINDOW_HEAP}},
	    HEAPS,
	    {{facts_of(device).size, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT},
	     {UINT64_C(16) << 30, 0},
	     {window, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT}}};
}

static void describe_memory_2(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties2 *out)
{
	VkPhysicalDeviceMemoryBudgetPropertiesEXT *budget =
	    in_chain(out, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT);
	struct card_facts facts = facts_of(device);

	describe_memory(device, &out->memoryProperties);
	if (budget)
		*budget = (VkPhysicalDeviceMemoryBudgetPropertiesEXT){
		    budget->sType,
		    budget->pNext,
		    {facts.size - facts.used + facts.own,
		     out->memoryProperties.memoryHeaps[HOST_HEAP].size, window},
		    {facts.own}};
}

static VkResult create_device(VkPhysicalDevice physical, const VkDeviceCreateInfo *info,
                              const VkAllocationCallbacks *allocator, VkDevice *out)
{
	int card = object_of(physical)->card;

	if (!graphics->take(card, device_cost))
		return VK_ERROR_OUT_OF_DEVICE_MEMORY;

	VkResult result = NEXT(vkCreateDevice)(physical, info, allocator, out);

	if (result != VK_SUCCESS) {
		graphics->give(card, device_cost);
		return result;
	}
	find_next_in_device = NEXT(vkGetDeviceProcAddr);
	next_allocate = NEXT(vkAllocateMemory);
	next_free = NEXT(vkFreeMemory);
	remember((struct object){.handle = *out, .card = card, .bytes = device_cost});
	return VK_SUCCESS;
}

static void destroy_device(VkDevice device, const VkAllocationCallbacks *allocator)
{
	for (struct object *each = objects; each < objects + MAX_OBJECTS; each++)
		if (each->owner == device || each->handle == device)
			forget(each);
	NEXT(vkDestroyDevice)(device, allocator);
}

static VkResult allocate(VkDevice device, const VkMemoryAllocateInfo *info,
                         const VkAllocationCallbacks *allocator, VkDeviceMemory *out)
{
	const VkImportMemoryFdInfoKHR *import =
	    in_chain(info, VK_STRUCTURE_TYPE_IMPORT_MEMORY_FD_INFO_KHR);
	uint64_t bytes = import || info->memoryTypeIndex == HOST_HEAP ? 0 : info->allocationSize;
	int card = object_of(device)->card;

	if (bytes && !graphics->take(card, bytes))
		return VK_ERROR_OUT_OF_DEVICE_MEMORY;

	VkResult result =
	    next_allocate(device,
	                  &(VkMemoryAllocateInfo){info->sType, import ? NULL : info->pNext,
	                                          info->allocationSize, 0},
	                  allocator, out);

	if (result == VK_SUCCESS)
		remember((struct object){*out, device, NULL, card, bytes});
	else if (bytes)
		graphics->give(card, bytes);
	if (result == VK_SUCCESS && import)
		close(import->fd);
	return result;
}

static void deallocate(VkDevice device, VkDeviceMemory memory,
                       const VkAllocationCallbacks *allocator)
{
	if (memory)
		forget(object_of(memory));
	next_free(device, memory, allocator);
}

static void buffer_needs(VkDevice device, VkBuffer buffer, VkMemoryRequirements *out)
{
	NEXT(vkGetBufferMemoryRequirements)(device, buffer, out);
	out->memoryTypeBits = (1 << HEAPS) - 1;
}

static PFN_vkVoidFunction hook_for(const char *name, PFN_vkVoidFunction next);

static PFN_vkVoidFunction find_in_device(VkDevice device, const char *name)
{
	return hook_for(name, find_next_in_device(device, name));
}

#define HOOK(name, hook)                                                                           \
	{                                                                                          \
		name, (PFN_vkVoidFunction)(hook)                                                   \
	}

static PFN_vkVoidFunction hook_for(const char *name, PFN_vkVoidFunction next)
{
	static const struct {
		const char *name;
		PFN_vkVoidFunction function;
	} hooks[] = {
	    HOOK("vkCreateInstance", create_instance),
	    HOOK("vkDestroyInstance", destroy_instance),
	    HOOK("vkEnumeratePhysicalDevices", list_devices),
	    HOOK("vkEnumeratePhysicalDeviceGroups", list_groups),
	    HOOK("vkGetPhysicalDeviceProperties", describe),
	    HOOK("vkGetPhysicalDeviceProperties2", describe_2),
	    HOOK("vkGetPhysicalDeviceMemoryProperties", describe_memory),
	    HOOK("vkGetPhysicalDeviceMemoryProperties2", describe_memory_2),
	    HOOK("vkCreateDevice", create_device),
	    HOOK("vkDestroyDevice", destroy_device),
	    HOOK("vkGetDeviceProcAddr", find_in_device),
	    HOOK("vkAllocateMemory", allocate),
	    HOOK("vkFreeMemory", deallocate),
	    HOOK("vkGetBufferMemoryRequirements", buffer_needs),
	};

	for (size_t i = 0; next && i < sizeof(hooks) / sizeof(hooks[0]); i++) {
		size_t length = strlen(hooks[i].name);

		if (strncmp(name, hooks[i].name, length) == 0 &&
		    (!name[length] || strcmp(name + length, "KHR") == 0))
			return hooks[i].function;
	}
	return next;
}

EXPORT PFN_vkVoidFunction vk_icdGetInstanceProcAddr(VkInstance instance, const char *name)
{
	return hook_for(name, find_next(instance, name));
}

EXPORT VkResult vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version)
{
	const char *path = getenv("SIMGPU_SOFTWARE_DRIVER");
	void *cuda = dlopen("libcuda.so.1", RTLD_LAZY);
	void *software = path ? dlopen(path, RTLD_LAZY) : NULL;

	if (!cuda || !software || !(graphics = dlsym(cuda, "simgpu_graphics")))
		return VK_ERROR_INCOMPATIBLE_DRIVER;
	find_next = (PFN_vkGetInstanceProcAddr)dlsym(software, "vk_icdGetInstanceProcAddr");
	*version = *version < 5 ? *version : 5;
	return ((PFN_vk_icdNegotiateLoaderICDInterfaceVersion)dlsym(software, __func__))(version);
}
