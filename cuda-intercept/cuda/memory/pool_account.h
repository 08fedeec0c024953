/*
 * Memory that the driver keeps to serve later requests from: a pool, or what a
 * device holds for graphs. What is charged is its size, as the driver reports it.
 */
#ifndef GPU_SHARED_POOL_ACCOUNT_H
#define GPU_SHARED_POOL_ACCOUNT_H

#include "cuda/memory/account.h"

/* Pool accounts are reused but never freed, so their list can be walked without a lock. */
struct pool_account {
	struct pool_account *next;
	bool in_use;
	pthread_mutex_t mutex; /* guards the rest */
	CUmemoryPool pool;     /* NULL for graphs */
	unsigned gpu;
	bool managed;
	bool destroyed; /* it can no longer be asked, and goes with its last allocation */
	uint64_t size;
	uint64_t allocations; /* how many are not yet freed */
};

/* Returns NULL if the host is out of memory. */
struct pool_account *pool_account_new(CUmemoryPool pool, unsigned gpu, bool managed);

/*
 * These need the account's mutex. Growth is taken from `paid`, a charge that is already in the
 * process's account, as far as that goes.
 */
uint64_t pool_account_ask_size(const struct pool_account *account);
void pool_account_resize(struct pool_account *account, uint64_t size, uint64_t *paid);
void pool_account_update(struct pool_account *account);
void pool_account_trim(struct pool_account *account);

/* Takes the mutex, and brings the charge up to date. */
void pool_account_refresh(struct pool_account *account);

/* A pool goes once it is destroyed and has no allocations. */
void pool_account_freed(struct pool_account *account);
CUresult pool_account_destroy(struct pool_account *account);

/* Whether any pool holds memory. */
bool pool_accounts_any(void);

#define EVERY_GPU UINT_MAX

/* Passes over an account whose pool is empty or may be growing. Capture must be relaxed. */
void pool_accounts_each(void (*update)(struct pool_account *), unsigned gpu);

#endif
