/*
 * A Vulkan program that a test drives a line at a time, with the replies of tests/probe. It takes
 * the loader's path. Each command has up to two numbers, and an error is given without its sign.
 */
#define VK_NO_PROTOTYPES
#include <dlfcn.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#include <vulkan/vulkan.h>

#define CALL(name) ((PFN_##name)find(instance, #name))
#define IN_DEVICE(name) ((PFN_##name)CALL(vkGetDeviceProcAddr)(device, #name))
#define CUDA(name) ((int (*)())dlsym(dlopen("libcuda.so.1", RTLD_LAZY), #name))
#define REPLY(...) (void)sprintf(reply + strlen(reply), " " __VA_ARGS__)
#define TRY(call)                                                                                  \
	do {                                                                                       \
		int result = (call);                                                               \
		if (result)                                                                        \
			return result;                                                             \
	} while (0)

enum { MOST = 16 };

static PFN_vkGetInstanceProcAddr find;
static VkInstance instance;
static VkPhysicalDevice physical[MOST];
static VkDevice device;
static char reply[1024];

#define COMMAND(name, first, second)                                                               \
	static int name(uint64_t first __attribute__((unused)),                                    \
	                uint64_t second __attribute__((unused)))

COMMAND(pid, a, b)
{
	REPLY("%d", getpid());
	return 0;
}

/* It gives the NVIDIA cards by name, and any other device as "other". */
COMMAND(start, minor, presents)
{
	VkApplicationInfo application = {VK_STRUCTURE_TYPE_APPLICATION_INFO,
	                                 .apiVersion = VK_MAKE_API_VERSION(0, 1, minor, 0)};
	VkInstanceCreateInfo info = {VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
	                             .pApplicationInfo = &application,
	                             .enabledExtensionCount = presents,
	                             .ppEnabledExtensionNames = (const char *[]){"VK_KHR_surface"}};
	VkPhysicalDeviceProperties properties;
	uint32_t count, one = 1;

	TRY(CALL(vkCreateInstance)(&info, NULL, &instance));
	TRY(CALL(vkEnumeratePhysicalDevices)(instance, &count, NULL));
	if (count > 1 &&
	    CALL(vkEnumeratePhysicalDevices)(instance, &one, physical) != VK_INCOMPLETE)
		return VK_ERROR_UNKNOWN;
	TRY(CALL(vkEnumeratePhysicalDevices)(instance, &count, physical));
	for (uint32_t i = 0; i < count; i++) {
		CALL(vkGetPhysicalDeviceProperties)(physical[i], &properties);
		for (char *space; (space = strchr(properties.deviceName, ' '));)
			*space = '-';
		REPLY("%s", properties.vendorID == 0x10de ? properties.deviceName : "other");
	}
	return 0;
}

COMMAND(groups, a, b)
{
	VkPhysicalDeviceGroupProperties all[MOST];
	uint32_t count;

	TRY(CALL(vkEnumeratePhysicalDeviceGroups)(instance, &count, NULL));
	for (uint32_t i = 0; i < count; i++)
		all[i] = (VkPhysicalDeviceGroupProperties){
		    .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_GROUP_PROPERTIES};
	TRY(CALL(vkEnumeratePhysicalDeviceGroups)(instance, &count, all));
	for (uint32_t i = 0; i < count; i++)
		REPLY("%u", all[i].physicalDeviceCount);
	return 0;
}

COMMAND(size, index, heap)
{
	VkPhysicalDeviceMemoryProperties memory;

	CALL(vkGetPhysicalDeviceMemoryProperties)(physical[index], &memory);
	REPLY("%" PRIu64, memory.memoryHeaps[heap].size);
	return 0;
}

COMMAND(left, index, heap)
{
	VkPhysicalDeviceMemoryBudgetPropertiesEXT budget = {
	    .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
	VkPhysicalDeviceMemoryProperties2 memory = {
	    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2, .pNext = &budget};

	CALL(vkGetPhysicalDeviceMemoryProperties2)(physical[index], &memory);
	REPLY("%" PRIu64, budget.heapBudget[heap] - budget.heapUsage[heap]);
	return 0;
}

COMMAND(use, index, shares_memory)
{
	VkDeviceQueueCreateInfo queue = {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
	                                 .queueCount = 1, .pQueuePriorities = &(float){1}};
	VkDeviceCreateInfo info = {
	    VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, .queueCreateInfoCount = 1,
	    .pQueueCreateInfos = &queue, .enabledExtensionCount = shares_memory,
	    .ppEnabledExtensionNames = (const char *[]){"VK_KHR_external_memory_fd"}};

	return CALL(vkCreateDevice)(physical[index], &info, NULL, &device);
}

COMMAND(destroy, a, b)
{
	CALL(vkDestroyDevice)(device, NULL);
	return 0;
}

static int allocate(uint64_t bytes, uint64_t type, const void *more, VkDeviceMemory *memory)
{
	TRY(CALL(vkAllocateMemory)(
	    device,
	    &(VkMemoryAllocateInfo){VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, more, bytes, type},
	    NULL, memory));
	REPLY("%" PRIuPTR, (uintptr_t)*memory);
	return 0;
}

COMMAND(alloc, bytes, type)
{
	return allocate(bytes, type, NULL, &(VkDeviceMemory){0});
}

COMMAND(release, memory, in_child)
{
	int status = 0;

	if (in_child && fork())
		return wait(&status) < 0 || status;
	CALL(vkFreeMemory)(device, (VkDeviceMemory)memory, NULL);
	if (in_child)
		_exit(0);
	return 0;
}

COMMAND(cuda_start, a, b)
{
	void *context;

	TRY(CUDA(cuInit)(0));
	TRY(CUDA(cuDevicePrimaryCtxRetain)(&context, 0));
	return CUDA(cuCtxSetCurrent)(context);
}

COMMAND(cuda_alloc, bytes, b)
{
	return CUDA(cuMemAlloc_v2)(&(uint64_t){0}, bytes);
}

/* Vulkan imports what it, or CUDA, has just made and exported. */
COMMAND(pass, bytes, from_cuda)
{
	const VkExternalMemoryHandleTypeFlagBits kind =
	    VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT;
	VkImportMemoryFdInfoKHR import = {VK_STRUCTURE_TYPE_IMPORT_MEMORY_FD_INFO_KHR, NULL, kind,
	                                  -1};
	VkExportMemoryAllocateInfo export = {VK_STRUCTURE_TYPE_EXPORT_MEMORY_ALLOCATE_INFO, NULL,
	                                     kind};
	VkMemoryGetFdInfoKHR get = {VK_STRUCTURE_TYPE_MEMORY_GET_FD_INFO_KHR, .handleType = kind};
	const int on_device_as_fd[8] = {1, 1, 1, 0};
	uint64_t handle;

	if (from_cuda) {
		TRY(CUDA(cuMemCreate)(&handle, bytes, on_device_as_fd, UINT64_C(0)));
		TRY(CUDA(cuMemExportToShareableHandle)(&import.fd, handle, 1, UINT64_C(0)));
	} else {
		TRY(allocate(bytes, 0, &export, &get.memory));
		TRY(IN_DEVICE(vkGetMemoryFdKHR)(device, &get, &import.fd));
	}
	return allocate(bytes, 0, &import, &(VkDeviceMemory){0});
}

/* As a compositor has opened its display. */
COMMAND(display, a, b)
{
	return open("/dev/dri/card0", O_RDONLY) < 0;
}

/* It names the functions that the layer stands before, of some that a frame calls and those that
 * allocate. */
COMMAND(hooked, a, b)
{
	static const char *const names[] = {"vkAllocateMemory", "vkFreeMemory",   "vkQueueSubmit",
	                                    "vkCmdDispatch",    "vkCreateBuffer", "vkMapMemory",
	                                    "vkWaitForFences"};
	Dl_info where;

	for (size_t i = 0; i < sizeof(names) / sizeof(names[0]); i++)
		if (dladdr(CALL(vkGetDeviceProcAddr)(device, names[i]), &where) &&
		    strstr(where.dli_fname, "gpu_shared"))
			REPLY("%s", names[i]);
	return 0;
}

/* The nanoseconds of an allocation and its free. */
COMMAND(cost, bytes, count)
{
	PFN_vkAllocateMemory take = IN_DEVICE(vkAllocateMemory);
	PFN_vkFreeMemory give = IN_DEVICE(vkFreeMemory);
	VkMemoryAllocateInfo info = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, NULL, bytes, 0};
	VkDeviceMemory memory;
	struct timespec from, to;

	clock_gettime(CLOCK_MONOTONIC, &from);
	for (uint64_t i = 0; i < count; i++) {
		TRY(take(device, &info, NULL, &memory));
		give(device, memory, NULL);
	}
	clock_gettime(CLOCK_MONOTONIC, &to);
	REPLY("%" PRIu64,
	      ((to.tv_sec - from.tv_sec) * 1000000000 + to.tv_nsec - from.tv_nsec) / (count ?: 1));
	return 0;
}

#define NAMED(name)                                                                                \
	{                                                                                          \
#name, name                                                                        \
	}

static const struct {
	const char *name;
	int (*run)(uint64_t, uint64_t);
} commands[] = {NAMED(pid),     NAMED(start),      NAMED(groups),     NAMED(size),
                NAMED(left),    NAMED(use),        NAMED(destroy),    NAMED(alloc),
                NAMED(release), NAMED(cuda_start), NAMED(cuda_alloc), NAMED(pass),
                NAMED(display), NAMED(hooked),     NAMED(cost)};

int main(int count, char **arguments)
{
	void *loader = count > 1 ? dlopen(arguments[1], RTLD_NOW) : NULL;
	char line[256];

	if (!loader || !(find = (PFN_vkGetInstanceProcAddr)dlsym(loader, "vkGetInstanceProcAddr")))
		return 2;
	while (fgets(line, sizeof(line), stdin)) {
		char *rest = line + strcspn(line, " \n");
		int result = VK_ERROR_UNKNOWN;

		*rest++ = *reply = '\0';

		uint64_t a = strtoull(rest, &rest, 10), b = strtoull(rest, NULL, 10);

		for (size_t i = 0; i < sizeof(commands) / sizeof(commands[0]); i++)
			if (strcmp(line, commands[i].name) == 0)
				result = commands[i].run(a, b);
		if (result)
			printf("error %d\n", abs(result));
		else
			printf("ok%s\n", reply);
		(void)fflush(stdout);
	}
	return 0;
}
