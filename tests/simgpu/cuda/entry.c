/* cuGetProcAddress. Every answer is the address of one of this library's own exported functions. */
#include "driver.h"

enum { FLAG_PER_THREAD = 2 };
enum { QUERY_FOUND, QUERY_NOT_FOUND, QUERY_TOO_NEW };

/* The table needs only addresses, so each symbol is declared under a name with no signature. */
#define ENTRY(name, since, suffix, per_thread)                                                     \
	EXPORT void address_of_##name##suffix(void) __asm__(#name #suffix);
#include "entries.def"
#undef ENTRY

static const struct entry {
	const char *name, *symbol;
	int since;
	bool per_thread;
	void (*address)(void);
} entries[] = {
#define ENTRY(name, since, suffix, per_thread)                                                     \
	{#name, #name #suffix, since, per_thread, address_of_##name##suffix},
#include "entries.def"
#undef ENTRY
};

static const struct entry *first_named(const char *name)
{
	size_t low = 0, high = COUNT(entries);

	while (low < high) {
		size_t middle = (low + high) / 2;

		if (strcmp(entries[middle].name, name) < 0)
			low = middle + 1;
		else
			high = middle;
	}
	return &entries[low];
}

API cuGetProcAddress_v2(const char *name, void (**out)(void), int version, uint64_t flags,
                        int *status)
{
	const struct entry *best = NULL;
	int found = QUERY_NOT_FOUND;

	REQUIRE(name && out && version <= CUDA_VERSION, INVALID_VALUE);

	const struct entry *first = first_named(name), *end = first;
	bool per_thread = false;

	/* The flag counts only for a call that has such a variant, but then rules out all others.
	 */
	for (; end < entries + COUNT(entries) && strcmp(end->name, name) == 0; end++)
		per_thread |= end->per_thread && flags == FLAG_PER_THREAD;
	for (const struct entry *each = first; each < end; each++) {
		if (each->per_thread != per_thread)
			continue;
		if (each->since <= version)
			best = each;
		else if (!link_lacks(each->symbol))
			found = QUERY_TOO_NEW;
	}
	*out = best && !link_lacks(best->symbol) ? best->address : NULL;
	if (status)
		*status = *out ? QUERY_FOUND : found;
	return CUDA_SUCCESS;
}

API cuGetProcAddress(const char *name, void (**out)(void), int version, uint64_t flags)
{
	TRY(cuGetProcAddress_v2(name, out, version, flags, NULL));
	return *out ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
