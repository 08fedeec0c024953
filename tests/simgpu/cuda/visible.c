/* Which devices a process sees, and in what order. */
#include <ctype.h>

#include "driver.h"

struct device devices[MAX_CARDS];
int device_count;

static bool starts_with(const char *uuid, const char *prefix)
{
	return strncasecmp(uuid, prefix, strlen(prefix)) == 0;
}

/* The card, or in MIG mode its first usable partition whose UUID starts with the prefix. */
static bool offer(struct card *card, const char *prefix, struct device *out)
{
	*out = (struct device){.card = card, .instance = NO_INSTANCE, .part = NO_INSTANCE};
	if (!LOAD(card->mig_mode))
		return !*prefix;
	for (out->instance = 0; out->instance < MAX_INSTANCES; out->instance++) {
		for (out->part = 0; out->part < MAX_SLICES; out->part++) {
			struct compute_instance *part =
			    &card->instances[out->instance].parts[out->part];

			if (LOAD(part->live) && starts_with(part->uuid, prefix) &&
			    link_may_use_partition(card, out->instance, out->part))
				return true;
		}
	}
	return false;
}

static int list_all(struct device *all)
{
	const char *order = getenv("CUDA_DEVICE_ORDER");
	bool by_bus = order && strcmp(order, "PCI_BUS_ID") == 0;
	int count = 0;

	for (uint32_t place = 0; place < node->card_count; place++) {
		for (uint32_t i = 0; i < node->card_count; i++) {
			struct card *card = &node->cards[i];

			if ((by_bus ? i : card->rank) == place && LOAD(card->health) != LOST &&
			    link_may_use_card(card) && offer(card, "", &all[count]))
				count++;
		}
	}
	return count;
}

/* A name is an ordinal, or the start of exactly one UUID. */
static bool resolve(const char *name, const struct device *all, int count, struct device *out)
{
	int matches = 0;

	for (int i = 0; i < count; i++) {
		struct device found = all[i];

		if (isdigit((unsigned char)*name)) {
			if (strtol(name, NULL, 10) != i)
				continue;
		} else if (strlen(name) <= 4 || !(starts_with(found.card->uuid, name) ||
		                                  offer(found.card, name, &found))) {
			continue;
		}
		*out = found;
		matches++;
	}
	return matches == 1;
}

/* The list ends at the first name that means nothing, and a card named twice empties it. */
static void choose(char *names, const struct device *all, int count)
{
	struct device next;

	for (char *name; (name = strsep(&names, ","));) {
		if (!resolve(name + strspn(name, " "), all, count, &next))
			return;
		for (int i = 0; i < device_count; i++) {
			if (devices[i].card == next.card) {
				/* A process uses only the first partition that it names on a card.
				 */
				device_count = next.instance == NO_INSTANCE ? 0 : device_count;
				return;
			}
		}
		devices[device_count++] = next;
	}
}

void devices_find(void)
{
	const char *visible = getenv("CUDA_VISIBLE_DEVICES");
	struct device all[MAX_CARDS];

	if (!visible) {
		device_count = list_all(devices);
		return;
	}

	size_t size = strlen(visible) + 1;
	char *names = memcpy(host_alloc(size), visible, size);

	device_count = 0;
	choose(names, all, list_all(all));
	free(names);
}
