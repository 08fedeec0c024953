/* This process's own slot. All but account_open need it to have been opened. */
#ifndef GPU_SHARED_ACCOUNT_H
#define GPU_SHARED_ACCOUNT_H

#include "common/base.h"
#include "cuda/driver/driver.h"

/* The driver hands out memory in blocks of this size. */
#define BLOCK (2 * MIB)

/* Memory that is in this process's account. */
struct charge {
	uint64_t bytes;
	unsigned gpu;
	unsigned context; /* the id of the context that it dies with, if any */
	bool managed;
	bool for_driver; /* it may fill the cap, and not only the ceiling */
};

/* Takes a slot, if this process has none yet. */
bool account_open(void);

struct usage_account *account_of(unsigned gpu);
struct parking_report *account_parking(void);

void account_note_vulkan(void);

void account_add(unsigned gpu, bool managed, uint64_t bytes);
void account_remove(unsigned gpu, bool managed, uint64_t bytes);

/*
 * Between these two the driver may hold less than the account says. The reason is
 * BUSY_CALL or BUSY_POOL.
 */
void account_enter(unsigned gpu, uint64_t reason);
void account_leave(unsigned gpu, uint64_t reason);

/* Unseen memory: the limiter's measurement if it is current, or else our estimate. */
uint64_t account_unseen(unsigned gpu);

/*
 * These bracket making or ending a context, under the GPU's context mutex. The
 * estimate rises by `arriving` at the start, and falls by `gone` at the end.
 */
void account_begin_change(unsigned gpu, uint64_t arriving);
void account_end_change(unsigned gpu, uint64_t gone);

/* Raises the estimate, until a measurement that begins after this replaces it. */
void account_add_unseen(unsigned gpu, uint64_t bytes);

/* Waits until a measurement replaces the estimate, if one is going to. */
void account_await_measurement(unsigned gpu);

/* Voids measurements that may have caught memory which was not yet in the account. */
void account_restate_unseen(unsigned gpu, uint64_t bytes);

#endif
