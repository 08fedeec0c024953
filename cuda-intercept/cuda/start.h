/* Finding the process's share, for CUDA or for Vulkan, whichever comes first. */
#ifndef GPU_SHARED_START_H
#define GPU_SHARED_START_H

#include "common/join.h"

/* As `join` in struct accounts. */
enum answer start_without_cuda(const uint8_t (*uuids)[16], unsigned count);

#endif
