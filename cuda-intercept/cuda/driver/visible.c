#include "cuda/driver/visible.h"

#include "common/share.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#define VISIBLE "CUDA_VISIBLE_DEVICES"

struct list {
	unsigned count;
	unsigned long items[PAGE_MAX_GPUS];
};

/* Like CUDA, it stops at the first item that is no number. */
static struct list parse(const char *text)
{
	struct list list = {0};
	char *end;

	for (; list.count < PAGE_MAX_GPUS; text = end + (*end == ',')) {
		text += strspn(text, " ");
		if (!isdigit((unsigned char)*text))
			break;
		list.items[list.count++] = strtoul(text, &end, 10);
	}
	return list;
}

/* Turns the host's numbers into places in the share, if each has one. */
static bool from_host_numbers(struct list *list)
{
	struct list places = *list;

	for (unsigned i = 0; i < list->count; i++) {
		const uint8_t *numbers = share.limits->numbers;
		const uint8_t *found =
		    list->items[i] < UNNUMBERED - 1
			? memchr(numbers, (int)list->items[i] + 1, share.gpu_count)
			: NULL;

		if (!found)
			return false;
		places.items[i] = found - numbers;
	}
	*list = places;
	return true;
}

static void keep_places(struct list *list)
{
	unsigned kept = 0;

	for (unsigned i = 0; i < list->count; i++)
		if (list->items[i] < share.gpu_count)
			list->items[kept++] = list->items[i];
	list->count = kept ?: share.gpu_count;
	for (unsigned gpu = 0; !kept && gpu < share.gpu_count; gpu++)
		list->items[gpu] = gpu;
}

static void spell(const struct list *places, char *text)
{
	for (unsigned i = 0; i < places->count; i++) {
		const uint8_t *uuid = share.limits->gpus[places->items[i]].uuid;

		text = stpcpy(text, i ? ",GPU" : "GPU");
		for (unsigned at = 0; at < 16; at++)
			text += sprintf(text,
			                at == 0 || (at >= 4 && at <= 10 && at % 2 == 0) ? "-%02x"
			                                                                : "%02x",
			                uuid[at]);
	}
}

CUresult visible_init(unsigned flags)
{
	static bool started;
	const char *given = getenv(VISIBLE);
	const char *order = getenv("CUDA_DEVICE_ORDER");
	struct list list = parse(given ?: "");
	bool of_host = list.count && from_host_numbers(&list);
	char uuids[PAGE_MAX_GPUS * sizeof(",GPU-00000000-0000-0000-0000-000000000000")];

	/* UUIDs are plain, and an empty list or -1 hides every GPU on purpose. */
	if (started || !share.limits->numbers[0] || (given && !list.count) ||
	    (of_host && order && strcmp(order, "PCI_BUS_ID") == 0))
		return driver.cuInit(flags);
	keep_places(&list);
	spell(&list, uuids);

	char *restored = given ? strdup(given) : NULL;

	setenv(VISIBLE, uuids, true);

	CUresult result = driver.cuInit(flags);

	/* The program reads it again, and passes it on. */
	if (restored)
		setenv(VISIBLE, restored, true);
	free(restored);
	started = result == CUDA_SUCCESS;
	return result;
}
