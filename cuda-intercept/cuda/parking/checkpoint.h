/*
 * The thread that moves this process off its cards and back, as the limiter orders.
 *
 * The process checkpoints itself, so the limiter needs neither CUDA nor ptrace, and a step
 * that has begun is finished whatever becomes of the limiter. While the process is locked or
 * parked, no other thread is inside this library or the driver: each waits where we can see it.
 */
#ifndef GPU_SHARED_CHECKPOINT_H
#define GPU_SHARED_CHECKPOINT_H

#include "cuda/driver/driver.h"

/*
 * For a call that inflight_enter has turned back. It starts the thread at the first call, asks
 * for a parked tenant to be woken, and waits. Unless it fails, the call is to try again.
 */
CUresult checkpoint_await(void);

/* Records, from inside a call, that the process can never be parked: an OBSTACLE_... */
void checkpoint_rule_out(uint32_t obstacle);

#endif
