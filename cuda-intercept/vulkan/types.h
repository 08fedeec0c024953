/* The little of Vulkan and of its loader that the layer needs. A test compares it with Khronos's.
 */
#ifndef GPU_SHARED_VULKAN_TYPES_H
#define GPU_SHARED_VULKAN_TYPES_H

#include <stdint.h>

typedef int VkResult;
typedef struct VkInstance_T *VkInstance;
typedef struct VkPhysicalDevice_T *VkPhysicalDevice;
typedef struct VkDevice_T *VkDevice;
typedef struct VkDeviceMemory_T *VkDeviceMemory;

enum {
	VK_SUCCESS = 0,
	VK_INCOMPLETE = 5,
	VK_ERROR_OUT_OF_HOST_MEMORY = -1,
	VK_ERROR_OUT_OF_DEVICE_MEMORY = -2,
	VK_ERROR_INITIALIZATION_FAILED = -3,
};

enum {
	VK_STRUCTURE_TYPE_LOADER_INSTANCE_CREATE_INFO = 47,
	VK_STRUCTURE_TYPE_LOADER_DEVICE_CREATE_INFO = 48,
	VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2 = 1000059001,
	VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_GROUP_PROPERTIES = 1000070000,
	VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_ID_PROPERTIES = 1000071004,
	VK_STRUCTURE_TYPE_IMPORT_MEMORY_FD_INFO_KHR = 1000074000,
	VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT = 1000178000,
	VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT = 1000237000,
};

enum {
	VK_API_VERSION_1_1 = 1 << 22 | 1 << 12,
	VK_LAYER_LINK_INFO = 0,
	VK_MEMORY_HEAP_DEVICE_LOCAL_BIT = 1,
};

typedef void (*PFN_vkVoidFunction)(void);
typedef PFN_vkVoidFunction (*PFN_vkGetInstanceProcAddr)(VkInstance, const char *);
typedef PFN_vkVoidFunction (*PFN_vkGetDeviceProcAddr)(VkDevice, const char *);

/* Every structure that can be in a chain begins like this. */
typedef struct {
	int sType;
	void *pNext;
} VkBaseOutStructure;

typedef struct {
	int sType;
	const void *pNext;
	const char *pApplicationName;
	uint32_t applicationVersion;
	const char *pEngineName;
	uint32_t engineVersion;
	uint32_t apiVersion;
} VkApplicationInfo;

typedef struct {
	int sType;
	const void *pNext;
	uint32_t flags;
	const VkApplicationInfo *pApplicationInfo;
	uint32_t enabledLayerCount;
	const char *const *ppEnabledLayerNames;
	uint32_t enabledExtensionCount;
	const char *const *ppEnabledExtensionNames;
} VkInstanceCreateInfo;

typedef struct {
	uint32_t apiVersion;
	uint32_t driverVersion;
	uint32_t vendorID;
	uint64_t unread[101];
} VkPhysicalDeviceProperties;

typedef struct {
	int sType;
	void *pNext;
	VkPhysicalDeviceProperties properties;
} VkPhysicalDeviceProperties2;

typedef struct {
	int sType;
	void *pNext;
	uint8_t deviceUUID[16];
	uint32_t unread[8];
} VkPhysicalDeviceIDProperties;

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): the layout is Vulkan's. */
typedef struct {
	int sType;
	void *pNext;
	uint32_t physicalDeviceCount;
	VkPhysicalDevice physicalDevices[32];
	uint32_t subsetAllocation;
} VkPhysicalDeviceGroupProperties;

typedef struct {
	uint32_t propertyFlags;
	uint32_t heapIndex;
} VkMemoryType;

typedef struct {
	uint64_t size;
	uint32_t flags;
} VkMemoryHeap;

typedef struct {
	uint32_t memoryTypeCount;
	VkMemoryType memoryTypes[32];
	uint32_t memoryHeapCount;
	VkMemoryHeap memoryHeaps[16];
} VkPhysicalDeviceMemoryProperties;

typedef struct {
	int sType;
	void *pNext;
	VkPhysicalDeviceMemoryProperties memoryProperties;
} VkPhysicalDeviceMemoryProperties2;

typedef struct {
	int sType;
	void *pNext;
	uint64_t heapBudget[16];
	uint64_t heapUsage[16];
} VkPhysicalDeviceMemoryBudgetPropertiesEXT;

typedef struct {
	int sType;
	const void *pNext;
	uint64_t allocationSize;
	uint32_t memoryTypeIndex;
} VkMemoryAllocateInfo;

/* VkImportMemoryHostPointerInfoEXT has its handleType in the same place. */
typedef struct {
	int sType;
	const void *pNext;
	uint32_t handleType;
	int fd;
} VkImportMemoryFdInfoKHR;

typedef struct {
	void *pNext;
	PFN_vkGetInstanceProcAddr pfnNextGetInstanceProcAddr;
	PFN_vkVoidFunction unread;
} VkLayerInstanceLink;

typedef struct {
	void *pNext;
	PFN_vkGetInstanceProcAddr pfnNextGetInstanceProcAddr;
	PFN_vkGetDeviceProcAddr pfnNextGetDeviceProcAddr;
} VkLayerDeviceLink;

/* VkLayerInstanceCreateInfo begins alike. With VK_LAYER_LINK_INFO, u is the next link. */
typedef struct {
	int sType;
	const void *pNext;
	int function;
	void *u;
} VkLayerDeviceCreateInfo;

typedef struct {
	int sType;
	void *pNext;
	uint32_t loaderLayerInterfaceVersion;
	PFN_vkGetInstanceProcAddr pfnGetInstanceProcAddr;
	PFN_vkGetDeviceProcAddr pfnGetDeviceProcAddr;
	PFN_vkVoidFunction pfnGetPhysicalDeviceProcAddr;
} VkNegotiateLayerInterface;

#endif
