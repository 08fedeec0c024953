/* Linear probing with no tombstones, so that churn never slows it. */
#include "common/table.h"

#include <stdlib.h>

struct cell {
	uint64_t key;
	union value value;
};

static const union value none;

/* The top bits of a product with 2^64 / phi spread keys that come at even steps. */
static size_t home_of(const struct table *table, uint64_t key)
{
	return (key >> 21 | key << 43) * UINT64_C(0x9e3779b97f4a7c15) >>
	       (64 - __builtin_ctzl(table->capacity));
}

/* The cell that holds the key, or the empty one where it belongs. One is always empty. */
static struct cell *find(const struct table *table, uint64_t key)
{
	size_t at = home_of(table, key);

	while (table->cells[at].value.word && table->cells[at].key != key)
		at = (at + 1) & (table->capacity - 1);
	return &table->cells[at];
}

__attribute__((cold)) static bool grow(struct table *table)
{
	struct table old = *table;
	size_t capacity = old.capacity ? 2 * old.capacity : 64;
	struct cell *cells = calloc(capacity, sizeof(*cells));

	if (!cells)
		return false;
	table->cells = cells;
	table->capacity = capacity;
	for (size_t at = 0; at < old.capacity; at++)
		if (old.cells[at].value.word)
			*find(table, old.cells[at].key) = old.cells[at];
	free(old.cells);
	return true;
}

/* Empties a cell, moving back each later entry that could no longer be found. */
static void vacate(struct table *table, size_t hole)
{
	size_t mask = table->capacity - 1;

	for (size_t at = (hole + 1) & mask; table->cells[at].value.word; at = (at + 1) & mask) {
		if (((at - home_of(table, table->cells[at].key)) & mask) >= ((at - hole) & mask)) {
			table->cells[hole] = table->cells[at];
			hole = at;
		}
	}
	table->cells[hole].value = none;
	table->count--;
}

union value table_get(const struct table *table, uint64_t key)
{
	return table->count ? find(table, key)->value : none;
}

void table_keep(struct table *table, uint64_t key, void *pointer)
{
	table_put(table, key, (union value){.pointer = pointer});
}

void table_prefetch(const struct table *table, uint64_t key)
{
	if (table->count)
		__builtin_prefetch(&table->cells[home_of(table, key)]);
}

union value table_put(struct table *table, uint64_t key, union value value)
{
	if (8 * table->count >= 5 * table->capacity && !grow(table))
		return table_take(table, key);

	struct cell *cell = find(table, key);
	union value old = cell->value;

	table->count += !old.word;
	*cell = (struct cell){key, value};
	return old;
}

union value table_take(struct table *table, uint64_t key)
{
	if (!table->count)
		return none;

	struct cell *cell = find(table, key);
	union value value = cell->value;

	if (value.word)
		vacate(table, (size_t)(cell - table->cells));
	return value;
}

void table_sweep(struct table *table, bool (*remove)(uint64_t key, union value value, void *data),
                 void *data)
{
	for (size_t at = 0; at < table->capacity; at++)
		while (table->cells[at].value.word &&
		       remove(table->cells[at].key, table->cells[at].value, data))
			vacate(table, at);
}
