#include "common/usage.h"

#include "common/slots.h"

/* A limiter that has gone would never take its last figure back. */
static uint64_t returning(unsigned gpu)
{
	uint64_t bytes = LOAD(share.limits->gpus[gpu].returning);

	return bytes && limiter_may_be_sampling(gpu) ? bytes : 0;
}

static inline uint64_t charge_of(const struct usage_account *account, const uint64_t *measured)
{
	/* released is read first, so that it is never ahead of reserved. */
	uint64_t released = LOAD(account->released);
	uint64_t held = LOAD(account->reserved) - released;

	held += LOAD(account->managed);
	return held + unseen_bytes(LOAD(account->estimate), LOAD(*measured));
}

uint64_t usage_of_slot(unsigned gpu, unsigned index)
{
	return charge_of(&slot_at(index)->accounts[gpu], &share.limits->measured[gpu][index]);
}

uint64_t usage_total(unsigned gpu)
{
	const uint64_t *measured = share.limits->measured[gpu];
	const uint64_t *end = measured + slots_used();
	const char *next = (const char *)slot_at(0);
	size_t slot_size = share.slot_size;
	uint64_t used = LOAD(share.limits->gpus[gpu].strays) + returning(gpu);

	for (; measured < end; measured++, next += slot_size) {
		const struct usage_slot *slot = (const struct usage_slot *)next;

		if (LOAD(slot->pid))
			used += charge_of(&slot->accounts[gpu], measured);
	}
	return used;
}

struct transient usage_transient(unsigned gpu)
{
	struct transient transient = {.returning = returning(gpu)};

	for (unsigned index = 0; index < slots_used(); index++) {
		const struct usage_slot *slot = slot_at(index);

		if (!LOAD(slot->pid))
			continue;
		transient.arriving += LOAD(slot->accounts[gpu].arriving);
		transient.in_flight |= LOAD(slot->accounts[gpu].busy) % BUSY_POOL != 0;
	}
	return transient;
}

struct report usage_report(unsigned gpu, uint64_t card_total, uint64_t card_free)
{
	struct report report;

	/* What others have borrowed of the cap is free to this tenant: it only has to ask. */
	if (LOAD(share.limits->gpus[gpu].loan.lease))
		card_free = card_total;
	slots_clear_dead();
	report.used = least(usage_total(gpu), least(share_most(gpu), card_total));
	report.total = least(share_is_auto() ? share_most(gpu) : most(share_cap(gpu), report.used),
	                     card_total);
	report.free =
	    least(minus(least(share_bookable(gpu), report.total), report.used), card_free);
	return report;
}
