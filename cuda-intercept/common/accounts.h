/*
 * What our libcuda.so.1 lends to the Vulkan layer, so that a process which uses both has one
 * slot and one count. None of it starts CUDA.
 *
 * The two libraries of one process may be of different releases. So a change to this struct takes
 * a new name.
 */
#ifndef GPU_SHARED_ACCOUNTS_H
#define GPU_SHARED_ACCOUNTS_H

#include "common/join.h"

#define ACCOUNTS_NAME "gpu_shared_accounts_1"

struct accounts {
	/* A process that has no share gets one of these GPUs, if there are any. */
	enum answer (*join)(const uint8_t (*uuids)[16], unsigned count);
	bool (*find_gpu)(const uint8_t uuid[16], unsigned *gpu);

	/* The most that the tenant can ever hold, and what it can have now. */
	uint64_t (*total)(unsigned gpu);
	uint64_t (*free)(unsigned gpu, uint64_t card_free);

	/* These bracket an allocation. A refusal says why, and leaves nothing to settle. */
	bool (*reserve)(unsigned gpu, uint64_t bytes);
	void (*settle)(unsigned gpu, uint64_t bytes, bool kept);
	void (*release)(unsigned gpu, uint64_t bytes);

	/* The same for a device, whose own memory is measured. */
	bool (*reserve_device)(unsigned gpu);
	void (*settle_device)(unsigned gpu, bool kept);
};

#endif
