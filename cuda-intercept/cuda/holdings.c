#include "cuda/holdings.h"

#include "common/tally.h"
#include "cuda/account.h"
#include "cuda/lock.h"
#include "cuda/table.h"

#include <string.h>

/* Every table maps to holdings. In `blocks`, units counts the block's small buffers. */
static struct {
	struct lock lock; /* guards the rest */
	struct table shelves[2];
	struct table blocks;
	uint64_t last_taken;
} held;

AFTER_FORK(forget_holdings)
{
	memset(&held, 0, sizeof(held));
}

union packed {
	struct holding holding;
	union value value;
};

static union value pack(struct holding holding)
{
	return (union packed){.holding = holding}.value;
}

static struct holding unpack(union value value)
{
	return (union packed){.value = value}.holding;
}

static struct holding owned_by(const struct charge *charge)
{
	return (struct holding){
	    .context = charge->context, .gpu = charge->gpu, .managed = charge->managed};
}

static bool same_owner(struct holding a, struct holding b)
{
	return a.context == b.context && a.gpu == b.gpu && a.managed == b.managed;
}

static uint64_t block_of(CUdeviceptr address)
{
	return address & ~(BLOCK - 1);
}

/* Returns whether the buffer was the block's last. The caller holds the lock. */
static bool leave_block(CUdeviceptr address, struct holding buffer)
{
	struct holding block = unpack(table_get(&held.blocks, block_of(address)));

	if (!block.units || !same_owner(block, buffer))
		return false;
	if (--block.units)
		table_put(&held.blocks, block_of(address), pack(block));
	else
		table_take(&held.blocks, block_of(address));
	return !block.units;
}

static void uncharge(uint64_t key, struct holding holding)
{
	uint64_t bytes = (uint64_t)holding.units * HOLDING_UNIT;

	if (holding.small) {
		lock(&held.lock);
		bytes = leave_block(key, holding) ? BLOCK : 0;
		unlock(&held.lock);
	}
	account_remove(holding.gpu, holding.managed, bytes);
}

/* An entry that the driver's answer displaces was freed where no hook saw it. */
static void put(enum shelf shelf, uint64_t key, struct holding holding)
{
	lock(&held.lock);
	union value stale = table_put(&held.shelves[shelf], key, pack(holding));
	unlock(&held.lock);

	if (stale.word)
		uncharge(key, unpack(stale));
}

void holdings_add(enum shelf shelf, uint64_t key, const struct charge *charge)
{
	struct holding holding = owned_by(charge);

	holding.units = charge->bytes / HOLDING_UNIT;
	put(shelf, key, holding);
}

bool holdings_add_small(CUdeviceptr address, const struct charge *charge)
{
	struct holding buffer = owned_by(charge);
	struct holding block = buffer;

	buffer.small = true;
	lock(&held.lock);
	struct holding known = unpack(table_get(&held.blocks, block_of(address)));

	block.units = same_owner(known, buffer) ? known.units + 1 : 1;
	table_put(&held.blocks, block_of(address), pack(block));
	union value stale = table_put(&held.shelves[BUFFERS], address, pack(buffer));
	unlock(&held.lock);

	if (stale.word)
		uncharge(address, unpack(stale));
	if (known.units && !same_owner(known, buffer))
		account_remove(known.gpu, known.managed, BLOCK);
	return block.units == 1;
}

void holdings_undo_small(CUdeviceptr address)
{
	lock(&held.lock);
	struct holding buffer = unpack(table_take(&held.shelves[BUFFERS], address));

	/* Another thread may have moved in, counting on the block being paid for. */
	if (!leave_block(address, buffer))
		account_add(buffer.gpu, buffer.managed, BLOCK);
	unlock(&held.lock);
}

bool holdings_take(enum shelf shelf, uint64_t key, struct holding *holding)
{
	lock(&held.lock);
	union value value = table_take(&held.shelves[shelf], key);

	/* Programs often free buffers in the order of their addresses. */
	table_prefetch(&held.shelves[shelf], key + 2 * (key - held.last_taken));
	held.last_taken = key;
	unlock(&held.lock);

	*holding = unpack(value);
	if (value.word)
		account_enter(holding->gpu, BUSY_CALL);
	return value.word != 0;
}

void holdings_release(uint64_t key, struct holding holding)
{
	uncharge(key, holding);
	account_leave(holding.gpu, BUSY_CALL);
}

CUresult holdings_settle(enum shelf shelf, uint64_t key, struct holding holding, CUresult result)
{
	if (result == CUDA_SUCCESS) {
		holdings_release(key, holding);
	} else {
		put(shelf, key, holding);
		account_leave(holding.gpu, BUSY_CALL);
	}
	return result;
}

struct sweep {
	unsigned gpu;
	unsigned context;
	bool blocks;
};

static bool release_if_owned(uint64_t key, union value value, void *data)
{
	const struct sweep *sweep = data;
	struct holding holding = unpack(value);

	(void)key;
	if (holding.gpu != sweep->gpu || holding.context != sweep->context)
		return false;
	account_remove(holding.gpu, holding.managed,
	               sweep->blocks ? BLOCK : (uint64_t)holding.units * HOLDING_UNIT);
	return true;
}

void holdings_release_context(unsigned gpu, unsigned context)
{
	lock(&held.lock);
	table_sweep(&held.shelves[BUFFERS], release_if_owned, &(struct sweep){gpu, context, false});
	table_sweep(&held.shelves[ARRAYS], release_if_owned, &(struct sweep){gpu, context, false});
	table_sweep(&held.blocks, release_if_owned, &(struct sweep){gpu, context, true});
	unlock(&held.lock);
}
