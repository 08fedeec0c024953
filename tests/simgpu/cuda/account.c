/* Taking memory from a card, and giving it back. */
#include "../timeline.h"
#include "memory.h"

/* Stands in for a program that reaches the card through OpenGL, Vulkan or MPS as well. */
static uint32_t chosen_lists(void)
{
	const char *names = getenv("SIMGPU_LISTS");

	if (!names)
		return LIST_COMPUTE;
	return (strcasestr(names, "compute") ? LIST_COMPUTE : 0) |
	       (strcasestr(names, "graphics") ? LIST_GRAPHICS : 0) |
	       (strcasestr(names, "mps") ? LIST_MPS : 0);
}

struct account *account_find(struct card *card)
{
	for (uint32_t i = 0; i < LOAD(card->account_count); i++)
		if (LOAD(card->accounts[i].serial) == process_serial)
			return &card->accounts[i];
	return NULL;
}

CUresult account_open_in(struct device *device, uint32_t lists)
{
	if (device->account)
		return CUDA_SUCCESS;

	struct message message = {.verb = ASK_ACCOUNT,
	                          .words = {device->instance, device->part, lists}};

	if (device->instance == NO_INSTANCE && (device->account = account_find(device->card))) {
		STORE(device->account->lists, device->account->lists | lists);
		return CUDA_SUCCESS;
	}
	REQUIRE(device_ask(device, &message, NULL) == GRANTED, DEVICE_UNAVAILABLE);
	device->account = &device->card->accounts[message.words[0]];
	return CUDA_SUCCESS;
}

CUresult account_open(struct device *device)
{
	return device->account ? CUDA_SUCCESS : account_open_in(device, chosen_lists());
}

static uint64_t units_of(uint64_t bytes)
{
	return (bytes + (1 << UNIT_SHIFT) - 1) >> UNIT_SHIFT;
}

/* Spins for half of an allocation's time: the card's figure changes in the middle of the call. */
static inline void linger(void)
{
	uint64_t ns = LOAD(node->knobs.alloc_ns) / 2;

	if (ns > 100000) {
		link_sleep(ns);
	} else if (ns) {
		for (uint64_t end = timeline_now() + ns; timeline_now() < end;)
			;
	}
}

CUresult account_take(struct device *device, uint64_t bytes)
{
	REQUIRE(bytes <= LARGEST, OUT_OF_MEMORY);
	REQUIRE(LOAD(device->card->health) != LOST, UNKNOWN);
	TRY(account_open(device));
	linger();

	uint64_t units = units_of(bytes), word = LOAD(device->account->units);

	do {
		if ((uint32_t)word < units) {
			struct message grow = {.verb = ASK_GROW, .words = {units}};
			enum refusal answer = device_ask(device, &grow, NULL);

			REQUIRE(answer != REFUSED_MEMORY, OUT_OF_MEMORY);
			REQUIRE(answer == GRANTED, UNKNOWN);
			break;
		}
	} while (!SWAP_IF(device->account->units, word, word + (units << 32) - units));
	linger();
	return CUDA_SUCCESS;
}

void account_give(struct device *device, uint64_t bytes)
{
	uint64_t units = units_of(bytes);

	if (!units)
		return;
	linger();
	__atomic_fetch_add(&device->account->units, units - (units << 32), __ATOMIC_SEQ_CST);
	linger();
}

/* Managed memory can be evicted, so it takes nothing from the card and is never refused. */
void account_add_managed(struct device *device, uint64_t bytes)
{
	STORE(device->account->managed, device->account->managed + bytes);
}

API cuMemGetInfo_v2(size_t *free_bytes, size_t *total)
{
	ENTER_CONTEXT();

	struct device *device = context->device;
	struct message room = {.verb = ASK_ROOM};
	uint64_t capacity = device_capacity(device),
		 used = link_used(device->card, device->instance);
	uint64_t left = used < capacity ? capacity - used : 0;

	if (node->cgroup_limits && device_ask(device, &room, NULL) == GRANTED &&
	    room.words[0] < left)
		left = room.words[0];
	if (free_bytes)
		*free_bytes = left;
	if (total)
		*total = capacity;
	return CUDA_SUCCESS;
}
