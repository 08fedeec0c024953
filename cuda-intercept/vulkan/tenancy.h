/* Whether a Vulkan program is in a share. */
#ifndef GPU_SHARED_TENANCY_H
#define GPU_SHARED_TENANCY_H

#include "common/accounts.h"

/* Set once tenancy_join has given JOINED. */
extern const struct accounts *accounts;

/*
 * Loads our libcuda.so.1, which keeps the accounts, and finds the share. A program on the host
 * that has none gets one of these GPUs, unless it is a part of a desktop. `presents` means that it
 * may draw in a window.
 */
enum answer tenancy_join(const uint8_t (*uuids)[16], unsigned count, bool presents);

#endif
