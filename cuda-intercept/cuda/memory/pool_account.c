#include "cuda/memory/pool_account.h"

#include "common/usage.h"
#include "cuda/driver/devices.h"

#include <stdlib.h>

static struct pool_account *first;
static unsigned filled; /* how many have a size */

AFTER_FORK(forget_pool_accounts)
{
	first = NULL;
	filled = 0;
}

static struct pool_account *find_unused(void)
{
	struct pool_account *account;

	for (account = LOAD(first); account; account = account->next)
		if (SWAP_IF(account->in_use, &(bool){false}, true))
			return account;
	account = calloc(1, sizeof(*account));
	if (!account)
		return NULL;
	account->in_use = true;
	while (!SWAP_IF(first, &account->next, account))
		;
	return account;
}

struct pool_account *pool_account_new(CUmemoryPool pool, unsigned gpu, bool managed)
{
	struct pool_account *account = find_unused();

	if (!account)
		return NULL;
	pthread_mutex_lock(&account->mutex);
	account->pool = pool;
	account->gpu = gpu;
	account->managed = managed;
	account->destroyed = false;
	pthread_mutex_unlock(&account->mutex);
	return account;
}

uint64_t pool_account_ask_size(const struct pool_account *account)
{
	uint64_t size = account->size;

	if (account->destroyed)
		return account->allocations ? size : 0;
	if (account->pool)
		driver.cuMemPoolGetAttribute(account->pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
		                             &size);
	else
		driver.cuDeviceGetGraphMemAttribute(device_of(account->gpu),
		                                    CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, &size);
	return size;
}

void pool_account_resize(struct pool_account *account, uint64_t size, uint64_t *paid)
{
	uint64_t growth = minus(size, account->size);
	uint64_t prepaid = least(growth, *paid);

	if (size && !account->size) {
		account_enter(account->gpu, BUSY_POOL);
		ADD(filled, 1);
	}
	*paid -= prepaid;
	if (growth > prepaid)
		account_add(account->gpu, account->managed, growth - prepaid);
	account_remove(account->gpu, account->managed, minus(account->size, size));
	if (!size && account->size) {
		account_leave(account->gpu, BUSY_POOL);
		SUBTRACT(filled, 1);
	}
	account->size = size;
}

void pool_account_update(struct pool_account *account)
{
	pool_account_resize(account, pool_account_ask_size(account), &(uint64_t){0});
}

void pool_account_trim(struct pool_account *account)
{
	if (!account->pool)
		driver.cuDeviceGraphMemTrim(device_of(account->gpu));
	else if (!account->destroyed)
		driver.cuMemPoolTrimTo(account->pool, 0);
	pool_account_update(account);
}

void pool_account_refresh(struct pool_account *account)
{
	pthread_mutex_lock(&account->mutex);
	if (account->size)
		pool_account_update(account);
	pthread_mutex_unlock(&account->mutex);
}

static void retire_if_done(struct pool_account *account)
{
	if (account->destroyed && !account->allocations) {
		pool_account_update(account);
		STORE(account->in_use, false);
	}
}

void pool_account_freed(struct pool_account *account)
{
	pthread_mutex_lock(&account->mutex);
	account->allocations--;
	retire_if_done(account);
	pthread_mutex_unlock(&account->mutex);
}

CUresult pool_account_destroy(struct pool_account *account)
{
	pthread_mutex_lock(&account->mutex);

	/* This is the last chance to learn how much its allocations hold. */
	if (account->allocations)
		pool_account_trim(account);

	CUresult result = driver.cuMemPoolDestroy(account->pool);

	account->destroyed = result == CUDA_SUCCESS;
	retire_if_done(account);
	pthread_mutex_unlock(&account->mutex);
	return result;
}

bool pool_accounts_any(void)
{
	return LOAD(filled) != 0;
}

void pool_accounts_each(void (*update)(struct pool_account *), unsigned gpu)
{
	for (struct pool_account *account = LOAD(first); account; account = account->next) {
		if (pthread_mutex_trylock(&account->mutex) != 0)
			continue;
		if (account->size && (gpu == EVERY_GPU || account->gpu == gpu))
			update(account);
		pthread_mutex_unlock(&account->mutex);
	}
}
