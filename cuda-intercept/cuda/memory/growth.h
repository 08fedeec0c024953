/* Charging a pool's growth, which the driver decides on inside a call. */
#ifndef GPU_SHARED_GROWTH_H
#define GPU_SHARED_GROWTH_H

#include "cuda/memory/budget.h"
#include "cuda/memory/pool_account.h"

/* A call that may make a pool grow. It holds the pool account's mutex. */
struct growth {
	struct pool_account *account;
	struct charge charge;
	bool covered;    /* all the growth that can be foreseen is reserved */
	uint64_t unseen; /* as it was before the call */
};

/*
 * Reserves for a request of between `bytes` and `most`. If that does not fit, it goes ahead as long
 * as the pool may be able to serve it. On success growth_end must follow. A refusal is not
 * reported.
 */
CUresult growth_begin(struct growth *growth, struct pool_account *account, uint64_t bytes,
                      uint64_t most);

/* After the call: whether its growth fits. If not, undo it and then call growth_undo. */
bool growth_fits(struct growth *growth);
void growth_undo(struct growth *growth);
void growth_end(struct growth *growth);

#endif
