#include "cuda/memory/budget.h"

#include "common/slots.h"
#include "common/usage.h"
#include "cuda/memory/lease.h"
#include "cuda/memory/reclaim.h"
#include "cuda/memory/refusal.h"

/* How long a request waits, by what stands in its way. */
#define RACE_TIMEOUT (5 * MILLISECOND)
#define MEMORY_TIMEOUT (2000 * MILLISECOND)
#define CONTEXT_TIMEOUT (10000 * MILLISECOND)

enum outcome { TAKEN, NO_ROOM, LOST_RACE };

/* A request that did not fit at once. */
struct wait {
	unsigned gpu;
	bool for_driver;
	int64_t timeout;
	int64_t since; /* 0 until room has been made */
};

/*
 * The room at the last sum. A request within it is summed only once, after it is
 * added. A larger one is first tried on paper, where it cannot make others fail.
 */
static uint64_t last_room[PAGE_MAX_GPUS];

static uint64_t ceiling_of(uint64_t size, bool for_driver)
{
	return for_driver ? size : fillable(size);
}

static bool has_room(unsigned gpu, bool for_driver, uint64_t bytes)
{
	/* The lease is read last. The limiter lowers it and then sums, so one of us sees the other.
	 */
	uint64_t used = usage_total(gpu);
	uint64_t ceiling = ceiling_of(lease_own(gpu), for_driver);

	if (plus(used, bytes) > ceiling)
		ceiling = ceiling_of(lease_with_loan(gpu), for_driver);
	STORE(last_room[gpu], minus(ceiling, used));
	return plus(used, bytes) <= ceiling;
}

static enum outcome raise_charge(struct charge *charge, uint64_t bytes)
{
	uint64_t more = minus(bytes, charge->bytes);

	if (!more)
		return TAKEN;
	if (more > LOAD(last_room[charge->gpu]) && !has_room(charge->gpu, charge->for_driver, more))
		return NO_ROOM;
	account_add(charge->gpu, charge->managed, more);
	if (!has_room(charge->gpu, charge->for_driver, 0)) {
		account_remove(charge->gpu, charge->managed, more);
		return LOST_RACE;
	}
	charge->bytes = bytes;
	return TAKEN;
}

static void make_room(unsigned gpu)
{
	reclaim_idle(gpu);

	/* The driver holds a dead process's memory a while, as the limiter will tell. */
	if (slots_clear_dead() && limiter_await_sample(gpu))
		limiter_await_sample(gpu);
}

/* Does what may help a request for `bytes` to fit. Returns false once nothing will. */
__attribute__((cold)) static bool try_again(struct wait *wait, uint64_t bytes, enum outcome outcome)
{
	if (bytes > ceiling_of(share_most(wait->gpu), wait->for_driver))
		return false;
	if (!wait->since) {
		make_room(wait->gpu);
		wait->since = now();
		return true;
	}
	if (lease_extend(wait->gpu, bytes, wait->for_driver)) {
		wait->since = now();
		return true;
	}

	uint64_t ceiling = ceiling_of(lease_with_loan(wait->gpu), wait->for_driver);
	int64_t waited = now() - wait->since;
	struct transient transient = usage_transient(wait->gpu);
	uint64_t excess = minus(usage_total(wait->gpu) + bytes, ceiling);

	if (waited > wait->timeout)
		return false;
	if (outcome == LOST_RACE || !excess || (transient.in_flight && waited < RACE_TIMEOUT)) {
		/* The clock's low digits keep two racers from meeting again. */
		sleep_for(waited % 499 * MICROSECOND);
		return true;
	}
	/* The lease may have fallen since lease_extend looked. */
	if (excess > transient.arriving + (waited < MEMORY_TIMEOUT ? transient.returning : 0))
		return lease_is_owed(wait->gpu, bytes, wait->for_driver) ||
		       has_room(wait->gpu, wait->for_driver, bytes);
	if (!limiter_await_sample(wait->gpu))
		sleep_for(10 * MILLISECOND);
	slots_clear_dead();
	return true;
}

CUresult budget_begin(struct charge *charge)
{
	if (!account_open()) {
		ADD(share.usage->refusals, 1);
		return CUDA_ERROR_OUT_OF_MEMORY;
	}
	charge->bytes = 0;
	account_enter(charge->gpu, BUSY_CALL);
	return CUDA_SUCCESS;
}

bool budget_try(struct charge *charge, uint64_t bytes)
{
	return raise_charge(charge, bytes) == TAKEN;
}

bool budget_try_harder(struct charge *charge, uint64_t bytes)
{
	if (budget_try(charge, bytes))
		return true;
	reclaim_idle(charge->gpu);
	slots_clear_dead();
	while (!budget_try(charge, bytes))
		if (!lease_extend(charge->gpu, bytes - charge->bytes, charge->for_driver))
			return budget_try(charge, bytes);
	return true;
}

bool budget_wait_for(struct charge *charge, uint64_t bytes)
{
	struct wait wait = {
	    .gpu = charge->gpu, .for_driver = charge->for_driver, .timeout = MEMORY_TIMEOUT};
	enum outcome outcome;
	bool may_fit = true;

	while (may_fit && (outcome = raise_charge(charge, bytes)) != TAKEN) {
		/* A call that has reserved nothing is in nobody's way while it waits. */
		uint64_t idle = charge->bytes ? 0 : BUSY_CALL;

		account_leave(charge->gpu, idle);
		may_fit = try_again(&wait, bytes - charge->bytes, outcome);
		account_enter(charge->gpu, idle);
	}
	return may_fit;
}

CUresult budget_reserve(struct charge *charge, uint64_t bytes, const char *what)
{
	CUresult result = budget_begin(charge);

	if (result != CUDA_SUCCESS || budget_wait_for(charge, bytes))
		return result;
	budget_settle(charge, 0);
	return refuse(charge->gpu, bytes, what);
}

void budget_settle(struct charge *charge, uint64_t kept)
{
	account_remove(charge->gpu, charge->managed, charge->bytes - kept);
	account_leave(charge->gpu, BUSY_CALL);
	charge->bytes = kept;
	if (kept)
		refusal_forget_held();
}

static enum outcome raise_estimate(unsigned gpu, uint64_t cost)
{
	if (!has_room(gpu, false, cost))
		return NO_ROOM;
	account_begin_change(gpu, cost);
	if (has_room(gpu, false, 0))
		return TAKEN;
	account_end_change(gpu, cost);
	return LOST_RACE;
}

CUresult budget_reserve_context(unsigned gpu, uint64_t *cost)
{
	struct wait wait = {.gpu = gpu, .timeout = CONTEXT_TIMEOUT};
	enum outcome outcome;

	if (!account_open()) {
		ADD(share.usage->refusals, 1);
		return CUDA_ERROR_OUT_OF_MEMORY;
	}
	do {
		/* The limiter may learn the real cost while we wait. */
		*cost = round_up(LOAD(share.limits->gpus[gpu].context_cost), PAGE_UNSEEN_UNIT);
		outcome = raise_estimate(gpu, *cost);
	} while (outcome != TAKEN && try_again(&wait, *cost, outcome));
	return outcome == TAKEN ? CUDA_SUCCESS : refuse(gpu, *cost, "a CUDA context");
}
