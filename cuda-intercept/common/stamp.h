/* Stamped figures, which page.h describes. */
#ifndef GPU_SHARED_STAMP_H
#define GPU_SHARED_STAMP_H

#include "common/base.h"
#include "page.h"

#define FIGURE_MASK ((UINT64_C(1) << PAGE_STAMP_SHIFT) - 1)

static inline uint64_t stamp_of(uint64_t figure)
{
	return figure >> PAGE_STAMP_SHIFT;
}

static inline uint64_t bytes_of(uint64_t figure)
{
	return (figure & FIGURE_MASK) * PAGE_UNSEEN_UNIT;
}

static inline uint64_t stamped(uint64_t stamp, uint64_t bytes)
{
	return stamp << PAGE_STAMP_SHIFT | least(bytes / PAGE_UNSEEN_UNIT, FIGURE_MASK);
}

static inline uint64_t unseen_bytes(uint64_t estimate, uint64_t measured)
{
	return bytes_of(stamp_of(measured) == stamp_of(estimate) ? measured : estimate);
}

#endif
