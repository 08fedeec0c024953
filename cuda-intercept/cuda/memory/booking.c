#include "cuda/memory/booking.h"

#include "common/say.h"
#include "common/slots.h"
#include "common/usage.h"
#include "cuda/memory/account.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Long enough for a restart of the daemon, and for room that is on its way. */
#define BOOKING_TIMEOUT (60000 * MILLISECOND)
#define NOTICE_TIME (3000 * MILLISECOND)

/* The count of rounds, plus one, at which a wait for the limiter ran out. */
static uint64_t given_up_at;

static bool cap_holds(unsigned gpu, uint64_t bytes, bool for_driver)
{
	return plus(usage_total(gpu), bytes) <= (for_driver ? share_cap(gpu) : share_ceiling(gpu));
}

static bool await_booking(unsigned gpu, uint64_t bytes, bool for_driver)
{
	const uint32_t *rounds = &share.limits->bookings;
	/* A round that is under way may have read the account too early. */
	uint32_t first = LOAD(*rounds);
	int64_t start = now();

	for (uint32_t seen = first;; seen = LOAD(*rounds)) {
		slots_clear_dead();
		if (cap_holds(gpu, bytes, for_driver))
			return true;
		if ((int32_t)((uint32_t)LOAD(share.limits->gpus[gpu].booking.refused_at) - first) >
		    0)
			return false;
		if (seen == first && now() - start > NOTICE_TIME)
			SAY_ONCE("share %.15s needs more memory booked, and waits up to a minute "
			         "for the gpu-shared daemon. Check that it runs.",
			         share.limits->share_id);
		if (now() - start > BOOKING_TIMEOUT) {
			STORE(given_up_at, (uint64_t)seen + 1);
			return false;
		}
		share_notify();
		syscall(SYS_futex, rounds, FUTEX_WAIT, seen,
		        &(struct timespec){.tv_nsec = 100 * MILLISECOND});
	}
}

bool booking_extend(unsigned gpu, uint64_t bytes, bool for_driver)
{
	if (!share_is_auto() || bytes > share_most(gpu) || cap_holds(gpu, bytes, for_driver) ||
	    LOAD(given_up_at) == (uint64_t)LOAD(share.limits->bookings) + 1)
		return false;
	ADD(account_of(gpu)->want, bytes);

	bool booked = await_booking(gpu, bytes, for_driver);

	SUBTRACT(account_of(gpu)->want, bytes);
	return booked;
}
