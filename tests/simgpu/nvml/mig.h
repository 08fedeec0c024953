/* Placements, which GPU instances and compute instances both have. A set of slices is a bit mask.
 */
#ifndef SIMGPU_NVML_MIG_H
#define SIMGPU_NVML_MIG_H

#include "nvml.h"

struct placement {
	unsigned start, size;
};

static inline uint32_t slices_at(uint32_t start, uint32_t size)
{
	return ((1U << size) - 1) << start;
}

static inline unsigned list_placements(uint32_t starts, uint32_t size, struct placement *out)
{
	for (uint32_t left = starts; out && left; left &= left - 1)
		*out++ = (struct placement){__builtin_ctz(left), size};
	return __builtin_popcount(starts);
}

static inline unsigned count_free(uint32_t starts, uint32_t size, uint32_t taken)
{
	unsigned count = 0;

	for (; starts; starts &= starts - 1)
		count += !(slices_at(__builtin_ctz(starts), size) & taken);
	return count;
}

#endif
