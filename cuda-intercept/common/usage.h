/* Adding up what the share's processes hold. */
#ifndef GPU_SHARED_USAGE_H
#define GPU_SHARED_USAGE_H

#include "common/base.h"

/*
 * An account's busy word counts its calls in the driver in the low half, and its
 * pools that may shrink unannounced in the high half.
 */
#define BUSY_CALL UINT64_C(1)
#define BUSY_POOL (UINT64_C(1) << 32)

/* The part of a GPU's use that may soon go by itself. */
struct transient {
	uint64_t returning; /* held by dead processes */
	uint64_t arriving;  /* reserved for contexts that may turn out smaller */
	bool in_flight;     /* some call has reserved memory that it may not keep */
};

/* What programs are told. total - used - free is what they can never have. */
struct report {
	uint64_t total;
	uint64_t used;
	uint64_t free;
};

/* What counts against the cap for the process in one slot. */
uint64_t usage_of_slot(unsigned gpu, unsigned index);

/* All that counts against the cap. It errs on the high side while accounts move. */
uint64_t usage_total(unsigned gpu);

struct transient usage_transient(unsigned gpu);

/*
 * Shows the share as if it were the card, given the card's own figures. The total is the cap, or
 * what a borrower uses while that is more: programs assert that what they hold is within the total.
 */
struct report usage_report(unsigned gpu, uint64_t card_total, uint64_t card_free);

#endif
