/* What every Vulkan layer must do: walk chains of structures, and find its record of an object. */
#ifndef GPU_SHARED_CHAIN_H
#define GPU_SHARED_CHAIN_H

#include "common/base.h"
#include "vulkan/types.h"

/* Gives the first structure of a type after `head`, or NULL. */
void *chain_find(const void *head, int type);

/* Gives the loader's link to the next layer, and leaves that layer its own. */
const void *chain_take_link(const void *head, int type);

/*
 * An instance and its physical devices begin with the same pointer of the loader's, and so do a
 * device and its queues. That is the key to a record. Keeping one fails with no memory.
 */
bool record_keep(const void *object, void *record);
void *record_of(const void *object);
void *record_take(const void *object);

#endif
