/* Scripts set CUDA_VISIBLE_DEVICES themselves, or clear it. Under exec they must still find their
 * share's GPUs. */
#ifndef GPU_SHARED_VISIBLE_H
#define GPU_SHARED_VISIBLE_H

#include "cuda/driver/driver.h"

/*
 * Calls the driver's cuInit. Numbers that are all those of the share's GPUs on the host mean those
 * GPUs. Other numbers count among the share's own, as in a container, and if they cannot, all are
 * visible.
 */
CUresult visible_init(unsigned flags);

#endif
