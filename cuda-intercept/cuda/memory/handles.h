/* The memory behind cuMemCreate's handles. */
#ifndef GPU_SHARED_HANDLES_H
#define GPU_SHARED_HANDLES_H

#include "common/base.h"

/* Records what the program has been told is the device's total. */
void handles_note_total(unsigned gpu, uint64_t total);

#endif
