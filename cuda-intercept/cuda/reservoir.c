#include "cuda/reservoir.h"

#include "common/tally.h"
#include "cuda/account.h"
#include "cuda/devices.h"

#include <stdlib.h>

/* Pools are seen to grow by this much at a time. Only how much is reserved depends on it. */
#define GROWTH_UNIT (32 * MIB)

static struct reservoir *first;
static unsigned filled; /* how many have a size */

AFTER_FORK(forget_reservoirs)
{
	first = NULL;
	filled = 0;
}

static struct reservoir *find_unused(void)
{
	struct reservoir *reservoir;

	for (reservoir = LOAD(first); reservoir; reservoir = reservoir->next)
		if (SWAP_IF(reservoir->in_use, &(bool){false}, true))
			return reservoir;
	reservoir = calloc(1, sizeof(*reservoir));
	if (!reservoir)
		return NULL;
	reservoir->in_use = true;
	while (!SWAP_IF(first, &reservoir->next, reservoir))
		;
	return reservoir;
}

struct reservoir *reservoir_new(CUmemoryPool pool, unsigned gpu, bool managed)
{
	struct reservoir *reservoir = find_unused();

	if (!reservoir)
		return NULL;
	pthread_mutex_lock(&reservoir->mutex);
	reservoir->pool = pool;
	reservoir->gpu = gpu;
	reservoir->managed = managed;
	reservoir->destroyed = false;
	pthread_mutex_unlock(&reservoir->mutex);
	return reservoir;
}

/* From here on, a static function needs the reservoir's mutex to be held. */

static uint64_t ask_size(const struct reservoir *reservoir)
{
	uint64_t size = reservoir->size;

	if (reservoir->destroyed)
		return reservoir->loans ? size : 0;
	if (reservoir->pool)
		driver.cuMemPoolGetAttribute(reservoir->pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
		                             &size);
	else
		driver.cuDeviceGetGraphMemAttribute(device_of(reservoir->gpu),
		                                    CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, &size);
	return size;
}

/* The most that it could serve without growing. Graphs that take turns share memory. */
static uint64_t ask_idle(const struct reservoir *reservoir)
{
	uint64_t used = 0;

	if (reservoir->pool)
		driver.cuMemPoolGetAttribute(reservoir->pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT,
		                             &used);
	return minus(reservoir->size, used);
}

/* Growth is taken from `paid`, a charge already in the account, as far as that goes. */
static void resize(struct reservoir *reservoir, uint64_t size, uint64_t *paid)
{
	uint64_t growth = minus(size, reservoir->size);
	uint64_t prepaid = least(growth, *paid);

	if (size && !reservoir->size) {
		account_enter(reservoir->gpu, BUSY_POOL);
		ADD(filled, 1);
	}
	*paid -= prepaid;
	if (growth > prepaid)
		account_add(reservoir->gpu, reservoir->managed, growth - prepaid);
	account_remove(reservoir->gpu, reservoir->managed, minus(reservoir->size, size));
	if (!size && reservoir->size) {
		account_leave(reservoir->gpu, BUSY_POOL);
		SUBTRACT(filled, 1);
	}
	reservoir->size = size;
}

static void look(struct reservoir *reservoir)
{
	resize(reservoir, ask_size(reservoir), &(uint64_t){0});
}

static void trim(struct reservoir *reservoir)
{
	if (!reservoir->pool)
		driver.cuDeviceGraphMemTrim(device_of(reservoir->gpu));
	else if (!reservoir->destroyed)
		driver.cuMemPoolTrimTo(reservoir->pool, 0);
	look(reservoir);
}

CUresult draw_begin(struct draw *draw, struct reservoir *reservoir, uint64_t bytes, uint64_t most)
{
	pthread_mutex_lock(&reservoir->mutex);
	*draw = (struct draw){.reservoir = reservoir,
	                      .charge = {.gpu = reservoir->gpu, .managed = reservoir->managed}};

	CUresult result = budget_begin(&draw->charge);

	if (result != CUDA_SUCCESS) {
		pthread_mutex_unlock(&reservoir->mutex);
		return result;
	}
	draw->unseen = account_unseen(reservoir->gpu);
	draw->covered = budget_try(&draw->charge, round_up(most, GROWTH_UNIT));
	if (draw->covered)
		return CUDA_SUCCESS;
	look(reservoir);
	if (budget_insist(&draw->charge, minus(bytes, ask_idle(reservoir))))
		return CUDA_SUCCESS;
	draw_end(draw);
	return CUDA_ERROR_OUT_OF_MEMORY;
}

bool draw_fits(struct draw *draw)
{
	uint64_t size = ask_size(draw->reservoir);
	uint64_t growth = minus(size, draw->reservoir->size);

	/* The card already holds the growth, so there is no waiting for room. */
	if (growth > draw->charge.bytes) {
		if (!budget_try_harder(&draw->charge, growth))
			return false;
		account_restate_unseen(draw->charge.gpu, draw->unseen);
	}
	resize(draw->reservoir, size, &draw->charge.bytes);
	return true;
}

void draw_spill(struct draw *draw)
{
	trim(draw->reservoir);
	account_restate_unseen(draw->charge.gpu, draw->unseen);
}

void draw_end(struct draw *draw)
{
	budget_settle(&draw->charge, 0);
	pthread_mutex_unlock(&draw->reservoir->mutex);
}

void reservoir_look(struct reservoir *reservoir)
{
	pthread_mutex_lock(&reservoir->mutex);
	if (reservoir->size)
		look(reservoir);
	pthread_mutex_unlock(&reservoir->mutex);
}

static void retire_if_done(struct reservoir *reservoir)
{
	if (reservoir->destroyed && !reservoir->loans) {
		look(reservoir);
		STORE(reservoir->in_use, false);
	}
}

void reservoir_repay(struct reservoir *reservoir)
{
	pthread_mutex_lock(&reservoir->mutex);
	reservoir->loans--;
	retire_if_done(reservoir);
	pthread_mutex_unlock(&reservoir->mutex);
}

CUresult reservoir_destroy(struct reservoir *reservoir)
{
	pthread_mutex_lock(&reservoir->mutex);

	/* This is the last chance to learn how much its loans hold. */
	if (reservoir->loans)
		trim(reservoir);

	CUresult result = driver.cuMemPoolDestroy(reservoir->pool);

	reservoir->destroyed = result == CUDA_SUCCESS;
	retire_if_done(reservoir);
	pthread_mutex_unlock(&reservoir->mutex);
	return result;
}

bool reservoirs_any(void)
{
	return LOAD(filled) != 0;
}

void reservoirs_look(void)
{
	for (struct reservoir *reservoir = LOAD(first); reservoir; reservoir = reservoir->next) {
		if (pthread_mutex_trylock(&reservoir->mutex) != 0)
			continue;
		if (reservoir->size)
			look(reservoir);
		pthread_mutex_unlock(&reservoir->mutex);
	}
}

void reservoirs_trim(unsigned gpu)
{
	for (struct reservoir *reservoir = LOAD(first); reservoir; reservoir = reservoir->next) {
		if (pthread_mutex_trylock(&reservoir->mutex) != 0)
			continue;
		if (reservoir->size && reservoir->gpu == gpu)
			trim(reservoir);
		pthread_mutex_unlock(&reservoir->mutex);
	}
}
