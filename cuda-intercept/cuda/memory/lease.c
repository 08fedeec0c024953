#include "cuda/memory/lease.h"

#include "common/say.h"
#include "common/usage.h"
#include "cuda/memory/account.h"

#include <time.h>

/* Long enough for a restart of the daemon, and for the driver to free a killed borrower's memory.
 */
#define CLAIM_TIMEOUT (60000 * MILLISECOND)
/* Longer than the limiter waits for other borrowers to give back their caches. */
#define WANT_TIMEOUT (3000 * MILLISECOND)

/* A lease below the cap that was waited out in vain. It counts for nothing until it changes. */
static uint64_t overruled[PAGE_MAX_GPUS];

static const struct loan *loan_of(unsigned gpu)
{
	return &share.limits->gpus[gpu].loan;
}

uint64_t lease_own(unsigned gpu)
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

uint64_t lease_with_loan(unsigned gpu)
{
	uint64_t lease = least(LOAD(loan_of(gpu)->lease), share_most(gpu));

	return lease > share_cap(gpu) && is_renewed(gpu) ? lease : lease_own(gpu);
}

static bool fits(uint64_t total, uint64_t size, bool for_driver)
{
	return total <= (for_driver ? size : fillable(size));
}

/* What the tenant would hold, less what is about to go by itself. */
static uint64_t lasting(unsigned gpu, uint64_t bytes)
{
	struct transient transient = usage_transient(gpu);

	return minus(plus(usage_total(gpu), bytes), transient.returning + transient.arriving);
}

bool lease_is_owed(unsigned gpu, uint64_t bytes, bool for_driver)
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

bool lease_extend(unsigned gpu, uint64_t bytes, bool for_driver)
{
	if (lease_is_owed(gpu, bytes, for_driver)) {
		claim(gpu, bytes, for_driver);
		return true;
	}
	return share_most(gpu) > share_cap(gpu) &&
	       !fits(plus(usage_total(gpu), bytes), lease_with_loan(gpu), for_driver) &&
	       !fits(lasting(gpu, bytes), share_cap(gpu), for_driver) &&
	       fits(lasting(gpu, bytes), share_most(gpu), for_driver) &&
	       want(gpu, bytes, for_driver);
}
