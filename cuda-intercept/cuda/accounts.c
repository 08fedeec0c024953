#include "common/accounts.h"

#include "common/share.h"
#include "common/usage.h"
#include "cuda/memory/budget.h"
#include "cuda/start.h"

#ifdef PARKING
#include "cuda/parking/checkpoint.h"
#include "cuda/parking/inflight.h"
#endif

/* What a Vulkan device is charged until it has been measured. */
#define DEVICE_COST (64 * MIB)

static uint64_t free_of(unsigned gpu, uint64_t card_free)
{
	return usage_report(gpu, UINT64_MAX, card_free).free;
}

static bool reserve(unsigned gpu, uint64_t bytes)
{
	return budget_reserve(&(struct charge){.gpu = gpu}, bytes, "a Vulkan allocation") ==
	       CUDA_SUCCESS;
}

static void settle(unsigned gpu, uint64_t bytes, bool kept)
{
	budget_settle(&(struct charge){.gpu = gpu, .bytes = bytes}, kept ? bytes : 0);
}

static void release(unsigned gpu, uint64_t bytes)
{
	account_remove(gpu, false, bytes);
}

/* Wakes a parked tenant. The driver cannot move Vulkan's memory, so it then stays. */
static bool stay_on_card(void)
{
#ifdef PARKING
	struct caller *self;

	while (!(self = inflight_enter()))
		if (checkpoint_await() != CUDA_SUCCESS)
			return false;
	checkpoint_rule_out(OBSTACLE_GRAPHICS);
	inflight_leave(self);
#endif
	return true;
}

/* The driver may make a CUDA context for a device, so this holds no context mutex. */
static bool reserve_device(unsigned gpu)
{
	if (!stay_on_card() || budget_reserve(&(struct charge){.gpu = gpu}, DEVICE_COST,
	                                      "a Vulkan device") != CUDA_SUCCESS)
		return false;
	account_note_vulkan();
	return true;
}

static void settle_device(unsigned gpu, bool kept)
{
	if (kept)
		account_add_unseen(gpu, DEVICE_COST);
	settle(gpu, DEVICE_COST, false);
	if (kept)
		account_await_measurement(gpu);
}

EXPORT const struct accounts accounts __asm__(ACCOUNTS_NAME) = {
    start_without_cuda, share_find_gpu, share_most, free_of, reserve, settle, release,
    reserve_device,     settle_device,
};
