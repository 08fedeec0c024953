/* Memory that a process takes through Vulkan. NVML then lists it under graphics. */
#include "../link/graphics.h"

#include "memory.h"

static struct device drawn[MAX_CARDS];

static bool describe(int index, struct card_facts *facts)
{
	pthread_mutex_lock(&driver_lock);
	bool usable = process_enrol() == CUDA_SUCCESS && index < (int)node->card_count &&
	              link_may_use_card(&node->cards[index]) && !node->cards[index].mig_mode;
	pthread_mutex_unlock(&driver_lock);

	if (!usable)
		return false;

	struct device *device = &drawn[index];
	const struct account *own = account_find(&node->cards[index]);

	device->card = &node->cards[index];
	device->instance = device->part = NO_INSTANCE;
	*facts = (struct card_facts){.size = device_capacity(device),
	                             .used = link_used(device->card, NO_INSTANCE),
	                             .own = own ? account_held(own) : 0};
	memcpy(facts->name, device->card->name, sizeof(facts->name));
	uuid_bytes(device->card->uuid, facts->uuid);
	return true;
}

static bool take(int index, uint64_t bytes)
{
	struct device *device = &drawn[index];

	pthread_mutex_lock(&driver_lock);
	bool taken = account_open_in(device, LIST_GRAPHICS) == CUDA_SUCCESS &&
	             account_take(device, bytes) == CUDA_SUCCESS;
	pthread_mutex_unlock(&driver_lock);

	return taken;
}

static void give(int index, uint64_t bytes)
{
	account_give(&drawn[index], bytes);
}

EXPORT const struct graphics simgpu_graphics = {describe, take, give};
