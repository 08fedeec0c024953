/*
 * Deciding whether memory fits the share, and its lease where memory is borrowed: see struct loan.
 *
 * A process adds to its own account and then sums all the accounts. Of two that
 * race for the last room, at least one sees the other and backs out.
 */
#ifndef GPU_SHARED_BUDGET_H
#define GPU_SHARED_BUDGET_H

#include "cuda/memory/account.h"

/*
 * Every call that allocates runs between budget_begin and budget_settle. The
 * charge starts at 0 bytes. Fails if the process can have no slot.
 */
CUresult budget_begin(struct charge *charge);

/* Raises the charge to `bytes` if there is room right now. */
bool budget_try(struct charge *charge, uint64_t bytes);

/* The same, but makes what room it can, and asks for a lease. */
bool budget_try_harder(struct charge *charge, uint64_t bytes);

/* The same, and waits for room that is on its way. */
bool budget_wait_for(struct charge *charge, uint64_t bytes);

/* budget_begin and budget_wait_for. A refusal names `what`, and leaves nothing to settle. */
CUresult budget_reserve(struct charge *charge, uint64_t bytes, const char *what);

/* Ends the call, and gives back all of the charge but `kept`. */
void budget_settle(struct charge *charge, uint64_t kept);

/* Reserves the cost of a context. If it succeeds, account_end_change must follow. */
CUresult budget_reserve_context(unsigned gpu, uint64_t *cost);

#endif
