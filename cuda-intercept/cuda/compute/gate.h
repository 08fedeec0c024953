/* The gate that the limiter closes on a tenant that has had its share of a GPU. */
#ifndef GPU_SHARED_GATE_H
#define GPU_SHARED_GATE_H

#include "common/base.h"

/* A closed gate may still let a few launches pass, for which another GPU is waiting. */
bool gate_is_closed(unsigned gpu);
void gate_count_launch(unsigned gpu);

/* Returns once the gate is open, or the limiter is found to be gone. */
void gate_wait(unsigned gpu);

#endif
