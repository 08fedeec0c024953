/* A share with memory=auto has its cap raised as it allocates. */
#ifndef GPU_SHARED_BOOKING_H
#define GPU_SHARED_BOOKING_H

#include "common/base.h"

/*
 * Asks the limiter for a cap that holds `bytes` more, and waits for its answer. Returns false if
 * the cap does already, cannot grow, or did not. `for_driver` is as in struct charge. The account
 * must be open.
 */
bool booking_extend(unsigned gpu, uint64_t bytes, bool for_driver);

#endif
