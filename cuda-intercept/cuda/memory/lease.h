/* What the tenant may hold right now, on a card where memory is borrowed: see struct loan. */
#ifndef GPU_SHARED_LEASE_H
#define GPU_SHARED_LEASE_H

#include "common/share.h"

/* The part of the cap that the tenant may hold without asking. */
uint64_t lease_own(unsigned gpu);

/* The same with what it may borrow without asking. This one reads the clock. */
uint64_t lease_with_loan(unsigned gpu);

/* Whether `bytes` more fit the cap, but not the lease. */
bool lease_is_owed(unsigned gpu, uint64_t bytes, bool for_driver);

/*
 * Asks the limiter for the room for `bytes` more, and waits for its answer. Returns false if
 * that cannot help, or did not. `for_driver` is as in struct charge. The account must be open.
 */
bool lease_extend(unsigned gpu, uint64_t bytes, bool for_driver);

#endif
