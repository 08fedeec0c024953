/* The gate that the limiter closes on a tenant that has had its share of a GPU. */
#ifndef GPU_SHARED_GATE_H
#define GPU_SHARED_GATE_H

#include "common/base.h"

bool gate_is_closed(unsigned gpu);

/* Returns once the gate is open, or the limiter is found to be gone. */
void gate_wait(unsigned gpu);

#endif
