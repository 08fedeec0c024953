/* What the simulated libcuda lends to the simulated Vulkan driver, so that a process is one. */
#ifndef SIMGPU_GRAPHICS_H
#define SIMGPU_GRAPHICS_H

#include <stdbool.h>
#include <stdint.h>

struct card_facts {
	char name[64];
	uint8_t uuid[16];
	uint64_t size, used, own; /* own is this process's part of used */
};

/* A card is named by NVML's index. CUDA_VISIBLE_DEVICES has no say. */
struct graphics {
	/* It is false for a card that this process may not use. */
	bool (*describe)(int card, struct card_facts *facts);
	bool (*take)(int card, uint64_t bytes);
	void (*give)(int card, uint64_t bytes);
};

#endif
