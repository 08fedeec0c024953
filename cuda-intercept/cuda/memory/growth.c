#include "cuda/memory/growth.h"

#include "cuda/memory/trimmer.h"

/* Pools are seen to grow by this much at a time. Only how much is reserved depends on it. */
#define GROWTH_UNIT (32 * MIB)

/* The most that it could serve without growing. Graphs that take turns share memory. */
static uint64_t ask_idle(const struct pool_account *account)
{
	uint64_t used = 0;

	if (account->pool)
		driver.cuMemPoolGetAttribute(account->pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT,
		                             &used);
	return minus(account->size, used);
}

CUresult growth_begin(struct growth *growth, struct pool_account *account, uint64_t bytes,
                      uint64_t most)
{
	pthread_mutex_lock(&account->mutex);
	*growth = (struct growth){.account = account,
	                          .charge = {.gpu = account->gpu, .managed = account->managed}};

	CUresult result = budget_begin(&growth->charge);

	if (result != CUDA_SUCCESS) {
		pthread_mutex_unlock(&account->mutex);
		return result;
	}
	growth->unseen = account_unseen(account->gpu);
	growth->covered = budget_try(&growth->charge, round_up(most, GROWTH_UNIT));
	if (growth->covered)
		return CUDA_SUCCESS;
	pool_account_update(account);
	if (budget_wait_for(&growth->charge, minus(bytes, ask_idle(account))))
		return CUDA_SUCCESS;
	growth_end(growth);
	return CUDA_ERROR_OUT_OF_MEMORY;
}

bool growth_fits(struct growth *growth)
{
	uint64_t size = pool_account_ask_size(growth->account);
	uint64_t more = minus(size, growth->account->size);

	/* The card already holds the growth, so there is no waiting for room. */
	if (more > growth->charge.bytes) {
		if (!budget_try_harder(&growth->charge, more))
			return false;
		account_restate_unseen(growth->charge.gpu, growth->unseen);
	}
	pool_account_resize(growth->account, size, &growth->charge.bytes);
	return true;
}

void growth_undo(struct growth *growth)
{
	pool_account_trim(growth->account);
	account_restate_unseen(growth->charge.gpu, growth->unseen);
}

void growth_end(struct growth *growth)
{
	budget_settle(&growth->charge, 0);
	pthread_mutex_unlock(&growth->account->mutex);
	trimmer_start(growth->charge.gpu);
}
