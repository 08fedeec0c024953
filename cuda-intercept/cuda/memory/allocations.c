#include "cuda/memory/allocations.h"

#include "common/lock.h"
#include "common/table.h"
#include "common/usage.h"

/* Every table maps to allocations. In `blocks`, units counts the block's small buffers. */
static struct {
	struct lock lock; /* guards the rest */
	struct table tables[2];
	struct table blocks;
	uint64_t last_taken;
} held;

ZERO_AFTER_FORK(held)

union packed {
	struct allocation allocation;
	union value value;
};

static union value pack(struct allocation allocation)
{
	return (union packed){.allocation = allocation}.value;
}

static struct allocation unpack(union value value)
{
	return (union packed){.value = value}.allocation;
}

static struct allocation owned_by(const struct charge *charge)
{
	return (struct allocation){
	    .context = charge->context, .gpu = charge->gpu, .managed = charge->managed};
}

static bool same_owner(struct allocation a, struct allocation b)
{
	return a.context == b.context && a.gpu == b.gpu && a.managed == b.managed;
}

static uint64_t block_of(CUdeviceptr address)
{
	return address & ~(BLOCK - 1);
}

/* Returns whether the buffer was the block's last. The caller holds the lock. */
static bool leave_block(CUdeviceptr address, struct allocation buffer)
{
	struct allocation block = unpack(table_get(&held.blocks, block_of(address)));

	if (!block.units || !same_owner(block, buffer))
		return false;
	if (--block.units)
		table_put(&held.blocks, block_of(address), pack(block));
	else
		table_take(&held.blocks, block_of(address));
	return !block.units;
}

static void uncharge(uint64_t key, struct allocation allocation)
{
	uint64_t bytes = (uint64_t)allocation.units * ALLOCATION_UNIT;

	if (allocation.small) {
		lock(&held.lock);
		bytes = leave_block(key, allocation) ? BLOCK : 0;
		unlock(&held.lock);
	}
	account_remove(allocation.gpu, allocation.managed, bytes);
}

/* An entry that the driver's answer displaces was freed where no hook saw it. */
static void put(enum allocation_kind kind, uint64_t key, struct allocation allocation)
{
	lock(&held.lock);
	union value stale = table_put(&held.tables[kind], key, pack(allocation));
	unlock(&held.lock);

	if (stale.word)
		uncharge(key, unpack(stale));
}

void allocations_add(enum allocation_kind kind, uint64_t key, const struct charge *charge)
{
	struct allocation allocation = owned_by(charge);

	allocation.units = charge->bytes / ALLOCATION_UNIT;
	put(kind, key, allocation);
}

bool allocations_add_small(CUdeviceptr address, const struct charge *charge)
{
	struct allocation buffer = owned_by(charge);
	struct allocation block = buffer;

	buffer.small = true;
	lock(&held.lock);
	struct allocation known = unpack(table_get(&held.blocks, block_of(address)));

	block.units = same_owner(known, buffer) ? known.units + 1 : 1;
	table_put(&held.blocks, block_of(address), pack(block));
	union value stale = table_put(&held.tables[BUFFERS], address, pack(buffer));
	unlock(&held.lock);

	if (stale.word)
		uncharge(address, unpack(stale));
	if (known.units && !same_owner(known, buffer))
		account_remove(known.gpu, known.managed, BLOCK);
	return block.units == 1;
}

void allocations_undo_small(CUdeviceptr address)
{
	lock(&held.lock);
	struct allocation buffer = unpack(table_take(&held.tables[BUFFERS], address));

	/* Another thread may have a buffer there by now, and count on the block being paid for. */
	if (!leave_block(address, buffer))
		account_add(buffer.gpu, buffer.managed, BLOCK);
	unlock(&held.lock);
}

struct freeing allocations_take(enum allocation_kind kind, uint64_t key)
{
	lock(&held.lock);
	union value value = table_take(&held.tables[kind], key);

	/* Programs often free buffers in the order of their addresses. */
	table_prefetch(&held.tables[kind], key + 2 * (key - held.last_taken));
	held.last_taken = key;
	unlock(&held.lock);

	if (value.word)
		account_enter(unpack(value).gpu, BUSY_CALL);
	return (struct freeing){kind, key, unpack(value), value.word != 0};
}

CUresult allocations_settle(const struct freeing *freeing, CUresult result)
{
	if (!freeing->found)
		return result;
	if (result == CUDA_SUCCESS)
		uncharge(freeing->key, freeing->allocation);
	else
		put(freeing->kind, freeing->key, freeing->allocation);
	account_leave(freeing->allocation.gpu, BUSY_CALL);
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
	struct allocation allocation = unpack(value);

	(void)key;
	if (allocation.gpu != sweep->gpu || allocation.context != sweep->context)
		return false;
	account_remove(allocation.gpu, allocation.managed,
	               sweep->blocks ? BLOCK : (uint64_t)allocation.units * ALLOCATION_UNIT);
	return true;
}

void allocations_release_context(unsigned gpu, unsigned context)
{
	lock(&held.lock);
	table_sweep(&held.tables[BUFFERS], release_if_owned, &(struct sweep){gpu, context, false});
	table_sweep(&held.tables[ARRAYS], release_if_owned, &(struct sweep){gpu, context, false});
	table_sweep(&held.blocks, release_if_owned, &(struct sweep){gpu, context, true});
	unlock(&held.lock);
}
