#include "cuda/memory/budget.h"

#include "common/say.h"
#include "common/slots.h"
#include "common/usage.h"
#include "cuda/memory/booking.h"
#include "cuda/memory/reclaim.h"
#include "cuda/memory/refusal.h"

/* How long a request waits, by what stands in its way. */
#define RACE_TIMEOUT (5 * MILLISECOND)
#define MEMORY_TIMEOUT (2000 * MILLISECOND)
#define CONTEXT_TIMEOUT (10000 * MILLISECOND)

/* Long enough for a restart of the daemon, and for the driver to free a killed borrower's memory.
 */
#define CLAIM_TIMEOUT (60000 * MILLISECOND)
/* Longer than the limiter waits for other borrowers to give back their caches. */
#define WANT_TIMEOUT (3000 * MILLISECOND)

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

/* A lease below the cap that was waited out in vain. It counts for nothing until it changes. */
static uint64_t overruled[PAGE_MAX_GPUS];

static const struct loan *loan_of(unsigned gpu)
{
	return &share.limits->gpus[gpu].loan;
}

/* The part of the cap that the tenant may hold without asking. */
static uint64_t lease_own(unsigned gpu)
{
	uint64_t lease = LOAD(loan_of(gpu)->lease);

	if (!lease || lease == LOAD(overruled[gpu]))
		return share_cap(gpu);
	return least(lease, share_cap(gpu));
}

/* The wall clock is the only one that a time namespace leaves alone. */
static bool is_renewed(unsigned gpu)
{
	return time(NULL) < LOAD(loan_of(gpu)->until);
}

/* The same with what it may borrow without asking. This one reads the clock. */
static uint64_t lease_with_loan(unsigned gpu)
{
	uint64_t lease = least(LOAD(loan_of(gpu)->lease), share_most(gpu));

	return lease > share_cap(gpu) && !share_is_auto() && is_renewed(gpu) ? lease
	                                                                     : lease_own(gpu);
}

static uint64_t ceiling_of(uint64_t size, bool for_driver)
{
	return for_driver ? size : fillable(size);
}

static bool fits(uint64_t total, uint64_t size, bool for_driver)
{
	return total <= ceiling_of(size, for_driver);
}

/* What the tenant would hold, less what is about to go by itself. */
static uint64_t lasting(unsigned gpu, uint64_t bytes)
{
	struct transient transient = usage_transient(gpu);

	return minus(plus(usage_total(gpu), bytes), transient.returning + transient.arriving);
}

/* Whether `bytes` more fit the cap, but not the lease. */
static bool lease_is_owed(unsigned gpu, uint64_t bytes, bool for_driver)
{
	return lease_own(gpu) < share_cap(gpu) &&
	       !fits(plus(usage_total(gpu), bytes), lease_own(gpu), for_driver) &&
	       fits(lasting(gpu, bytes), share_cap(gpu), for_driver);
}

static void claim(unsigned gpu, uint64_t bytes, bool for_driver)
{
	int64_t deadline = now() + CLAIM_TIMEOUT;

	ADD(account_of(gpu)->claim, bytes);
	while (lease_is_owed(gpu, bytes, for_driver)) {
		sleep_for(MILLISECOND);
		if (now() < deadline)
			continue;
		SAY_ONCE("memory that share %.15s has lent has not come back in a minute, so an "
		         "allocation may fail. Check that the gpu-shared daemon runs.",
		         share.limits->share_id);
		STORE(overruled[gpu], LOAD(loan_of(gpu)->lease));
	}
	SUBTRACT(account_of(gpu)->claim, bytes);
}

static bool want(unsigned gpu, uint64_t bytes, bool for_driver)
{
	int64_t start = now();
	bool granted;

	ADD(account_of(gpu)->want, bytes);

	/* The round that is under way may have read the account too early. */
	uint32_t first = LOAD(loan_of(gpu)->rounds);

	for (;; sleep_for(MILLISECOND)) {
		int64_t waited = now() - start;

		/* With no lease yet, the share is so new that the limiter has not seen it. */
		bool answered = LOAD(loan_of(gpu)->rounds) - first >= 2 || waited > WANT_TIMEOUT ||
		                (LOAD(loan_of(gpu)->until) && !is_renewed(gpu));

		granted = fits(plus(usage_total(gpu), bytes), lease_with_loan(gpu), for_driver);
		if (granted || answered)
			break;
	}
	SUBTRACT(account_of(gpu)->want, bytes);
	return granted;
}

/*
 * Asks the limiter for the room for `bytes` more, and waits for its answer. Returns false if
 * that cannot help, or did not. `for_driver` is as in struct charge. The account must be open.
 */
static bool lease_extend(unsigned gpu, uint64_t bytes, bool for_driver)
{
	if (lease_is_owed(gpu, bytes, for_driver)) {
		claim(gpu, bytes, for_driver);
		return true;
	}
	if (share_is_auto())
		return booking_extend(gpu, bytes, for_driver);
	return share_most(gpu) > share_cap(gpu) &&
	       !fits(plus(usage_total(gpu), bytes), lease_with_loan(gpu), for_driver) &&
	       !fits(lasting(gpu, bytes), share_cap(gpu), for_driver) &&
	       fits(lasting(gpu, bytes), share_most(gpu), for_driver) &&
	       want(gpu, bytes, for_driver);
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
	/* Its pools keep what they cache for as long as there is more to book. */
	if (!wait->since && booking_extend(wait->gpu, bytes, wait->for_driver))
		return true;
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
	if (budget_try(charge, bytes) ||
	    (booking_extend(charge->gpu, bytes - charge->bytes, charge->for_driver) &&
	     budget_try(charge, bytes)))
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
