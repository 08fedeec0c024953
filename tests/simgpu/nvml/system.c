/* Starting, and finding devices. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "nvml.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned users;
static uint32_t visible; /* a bit for each card */

/* Handles point into this, because callers may check that they are real addresses. */
static const char handles[HANDLE_KINDS][MAX_CARDS][MAX_INSTANCES + 1][MAX_SLICES + 1];

static nvmlReturn_t start(void)
{
	uint32_t cards = 0;

	REQUIRE(link_open() && !LOAD(node->knobs.driver_unloaded), DRIVER_NOT_LOADED);
	REQUIRE(link_may_use_driver(), OPERATING_SYSTEM);
	for (uint32_t i = 0; i < node->card_count; i++)
		cards |= (uint32_t)link_may_use_card(&node->cards[i]) << i;
	STORE(visible, cards);
	return NVML_SUCCESS;
}

API nvmlInit_v2(void)
{
	pthread_mutex_lock(&lock);

	nvmlReturn_t result = users ? NVML_SUCCESS : start();

	STORE(users, users + !result);
	pthread_mutex_unlock(&lock);
	return result;
}

SAME_AS(nvmlInit_v2, nvmlInit, (), void)
SAME_AS(nvmlInit_v2, nvmlInitWithFlags, (), unsigned flags UNUSED)

API nvmlShutdown(void)
{
	pthread_mutex_lock(&lock);

	nvmlReturn_t result = check_started();

	STORE(users, users - !result);
	pthread_mutex_unlock(&lock);
	return result;
}

nvmlReturn_t check_started(void)
{
	return LOAD(users) ? NVML_SUCCESS : NVML_ERROR_UNINITIALIZED;
}

nvmlReturn_t ask(const struct card *card, struct message *message)
{
	message->card = (uint32_t)(card - node->cards);
	return (nvmlReturn_t)link_ask_once(message);
}

nvmlReturn_t put_text(char *out, unsigned size, const char *text)
{
	REQUIRE(out, INVALID_ARGUMENT);
	REQUIRE(strlen(text) < size, INSUFFICIENT_SIZE);
	memcpy(out, text, strlen(text) + 1);
	return NVML_SUCCESS;
}

handle_t handle_of(enum handle_kind kind, const struct card *card, int instance, int part)
{
	return &handles[kind][card - node->cards][instance + 1][part + 1];
}

nvmlReturn_t handle_open(enum handle_kind kind, handle_t handle, struct target *out)
{
	size_t at = (uintptr_t)handle - (uintptr_t)handles[kind];

	TRY(check_started());
	REQUIRE(at < node->card_count * sizeof(handles[0][0]), INVALID_ARGUMENT);
	out->card = &node->cards[at / sizeof(handles[0][0])];
	out->instance = (int)(at / (MAX_SLICES + 1) % (MAX_INSTANCES + 1)) - 1;
	out->part = (int)(at % (MAX_SLICES + 1)) - 1;
	while (LOAD(out->card->health) == HUNG)
		link_sleep(2000000);
	REQUIRE(LOAD(out->card->health) != LOST, GPU_IS_LOST);
	if (out->instance == NO_INSTANCE)
		return kind == HANDLE_DEVICE ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
	REQUIRE(LOAD(out->card->instances[out->instance].live) &&
	            (out->part == NO_INSTANCE || LOAD(part_of(out)->live)),
	        INVALID_ARGUMENT);
	return NVML_SUCCESS;
}

int card_index(const struct card *card)
{
	uint32_t bit = 1U << (card - node->cards), cards = LOAD(visible);

	return cards & bit ? __builtin_popcount(cards & (bit - 1)) : -1;
}

API nvmlDeviceGetCount_v2(unsigned *count)
{
	TRY(check_started());
	REQUIRE(count, INVALID_ARGUMENT);
	*count = __builtin_popcount(LOAD(visible));
	return NVML_SUCCESS;
}

static nvmlReturn_t hand_out(const struct card *card, int instance, int part, handle_t *out)
{
	REQUIRE(out, INVALID_ARGUMENT);
	REQUIRE(LOAD(card->health) != LOST, GPU_IS_LOST);
	*out = handle_of(HANDLE_DEVICE, card, instance, part);
	return NVML_SUCCESS;
}

API nvmlDeviceGetHandleByIndex_v2(unsigned index, handle_t *out)
{
	TRY(check_started());
	for (struct card *card = node->cards; card < node->cards + node->card_count; card++)
		if (index < MAX_CARDS && card_index(card) == (int)index)
			return hand_out(card, NO_INSTANCE, NO_INSTANCE, out);
	return NVML_ERROR_INVALID_ARGUMENT;
}

API nvmlDeviceGetHandleByUUID(const char *uuid, handle_t *out)
{
	struct target found;

	TRY(check_started());
	REQUIRE(uuid, INVALID_ARGUMENT);
	for (struct card *card = node->cards; card < node->cards + node->card_count; card++) {
		if (card_index(card) < 0)
			continue;
		if (strcasecmp(card->uuid, uuid) == 0)
			return hand_out(card, NO_INSTANCE, NO_INSTANCE, out);
		for (unsigned i = 0; *uuid == 'M' && partition_at(card, i, &found); i++)
			if (strcasecmp(part_of(&found)->uuid, uuid) == 0)
				return hand_out(card, found.instance, found.part, out);
	}
	return NVML_ERROR_NOT_FOUND;
}

API nvmlDeviceGetHandleByPciBusId_v2(const char *id, handle_t *out)
{
	TRY(check_started());
	REQUIRE(id && strchr(id, ':'), INVALID_ARGUMENT);

	const char *bus = strchr(id, ':') == strrchr(id, ':') ? id : strchr(id, ':') + 1;

	for (struct card *card = node->cards; card < node->cards + node->card_count; card++)
		if (card_index(card) >= 0 && card->bus == strtoul(bus, NULL, 16))
			return hand_out(card, NO_INSTANCE, NO_INSTANCE, out);
	return NVML_ERROR_NOT_FOUND;
}

SAME_AS(nvmlDeviceGetCount_v2, nvmlDeviceGetCount, (count), unsigned *count)
SAME_AS(nvmlDeviceGetHandleByIndex_v2, nvmlDeviceGetHandleByIndex, (index, out), unsigned index,
        handle_t *out)
SAME_AS(nvmlDeviceGetHandleByPciBusId_v2, nvmlDeviceGetHandleByPciBusId, (id, out), const char *id,
        handle_t *out)

API nvmlSystemGetDriverVersion(char *out, unsigned size)
{
	TRY(check_started());
	return put_text(out, size, node->version);
}

API nvmlSystemGetNVMLVersion(char *out, unsigned size)
{
	char version[VERSION_SIZE + 3];

	TRY(check_started());
	(void)snprintf(version, sizeof(version), "13.%s", node->version);
	return put_text(out, size, version);
}

API nvmlSystemGetCudaDriverVersion_v2(int *version)
{
	REQUIRE(version, INVALID_ARGUMENT);
	*version = 13020;
	return NVML_SUCCESS;
}

SAME_AS(nvmlSystemGetCudaDriverVersion_v2, nvmlSystemGetCudaDriverVersion, (version), int *version)

#define AS_CASE(name, code, text)                                                                  \
	case NVML_ERROR_##name:                                                                    \
		return text;

EXPORT const char *nvmlErrorString(nvmlReturn_t result)
{
	switch (result) {
		NVML_ERRORS(AS_CASE)
	case NVML_SUCCESS:
		return "Success";
	}
	return "Unknown Error";
}
