/* A device on a card of the share has its own memory, and what it allocates there, charged. */
#ifndef GPU_SHARED_DEVICE_H
#define GPU_SHARED_DEVICE_H

#include "vulkan/types.h"

VkResult create_device(VkPhysicalDevice physical, const void *info, const void *allocator,
                       VkDevice *out);

/* Gives the next layer's own function for every call but those that allocate and free. */
PFN_vkVoidFunction find_in_device(VkDevice handle, const char *name);

#endif
