#ifndef GPU_SHARED_NVML_MEMORY_H
#define GPU_SHARED_NVML_MEMORY_H

#include "common/base.h"

/*
 * The most that a list of the share's processes may add up to. Monitors read the total and then
 * the list, and abort on a process that is larger, so a borrower's growth in between shows late.
 */
uint64_t memory_for_processes(unsigned gpu);

#endif
