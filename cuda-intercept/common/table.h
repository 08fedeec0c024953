/* A hash table from addresses or handles to words. Callers lock it. */
#ifndef GPU_SHARED_TABLE_H
#define GPU_SHARED_TABLE_H

#include "common/base.h"

/* A value of 0 means that there is none. */
union value {
	uint64_t word;
	void *pointer;
};

/* Empty when zeroed. */
struct table {
	struct cell *cells;
	size_t capacity; /* a power of two, or 0 */
	size_t count;
};

union value table_get(const struct table *table, uint64_t key);

/*
 * Returns the value that it replaces. If the host is out of memory the entry is
 * lost; what it stood for then stays charged, which is the safe side.
 */
union value table_put(struct table *table, uint64_t key, union value value);

/* The same for a pointer, under a key that has none. */
void table_keep(struct table *table, uint64_t key, void *pointer);

/* Hints that a key will soon be looked for. */
void table_prefetch(const struct table *table, uint64_t key);

/* Removes an entry and returns its value. */
union value table_take(struct table *table, uint64_t key);

/* Removes the entries for which `remove` is true. It may see one that it keeps twice. */
void table_sweep(struct table *table, bool (*remove)(uint64_t key, union value value, void *data),
                 void *data);

#endif
