/* A card's recovery action, and its Xid errors. */
#include <stdlib.h>

#include "nvml.h"

enum { FIELD_RECOVERY_ACTION = 230, VALUE_UNSIGNED = 1, EVENT_XID = 8 };

struct field {
	unsigned id, scope;
	int64_t time_us, latency_us;
	unsigned type;
	nvmlReturn_t result;
	uint64_t value;
};

struct event {
	handle_t device;
	uint64_t type, data;
	int instance, compute_instance;
};

/* Of several errors that come between two waits, a set gets only the last. */
struct event_set {
	bool registered[MAX_CARDS];
	uint64_t seen[MAX_CARDS];
};

API nvmlDeviceGetFieldValues(handle_t handle, int count, struct field *fields)
{
	OPEN(HANDLE_DEVICE, fields);
	for (struct field *field = fields; field < fields + count; field++) {
		bool known = field->id == FIELD_RECOVERY_ACTION && !LOAD(card->no_recovery_field);

		field->result = known ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
		field->type = VALUE_UNSIGNED;
		field->value = known ? LOAD(card->recovery_action) : 0;
	}
	return NVML_SUCCESS;
}

API nvmlDeviceGetSupportedEventTypes(handle_t handle, uint64_t *types)
{
	OPEN_CARD(types);
	*types = EVENT_XID;
	return NVML_SUCCESS;
}

API nvmlEventSetCreate(struct event_set **out)
{
	TRY(check_started());
	REQUIRE(out, INVALID_ARGUMENT);
	*out = calloc(1, sizeof(**out));
	return *out ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_RESOURCES;
}

API nvmlEventSetFree(struct event_set *set)
{
	free(set);
	return check_started();
}

API nvmlDeviceRegisterEvents(handle_t handle, uint64_t types, struct event_set *set)
{
	OPEN_CARD(set);
	REQUIRE(types == EVENT_XID, NOT_SUPPORTED);
	set->seen[card - node->cards] = LOAD(card->xid);
	set->registered[card - node->cards] = true;
	return NVML_SUCCESS;
}

API nvmlEventSetWait_v2(struct event_set *set, struct event *out, unsigned milliseconds)
{
	TRY(check_started());
	REQUIRE(set && out, INVALID_ARGUMENT);
	for (uint64_t end = link_now() + milliseconds * 1000000ULL;; link_sleep(5000000)) {
		for (uint32_t i = 0; i < node->card_count; i++) {
			struct card *card = &node->cards[i];
			uint64_t xid = LOAD(card->xid);

			if (!set->registered[i] || xid == set->seen[i])
				continue;
			set->seen[i] = xid;
			*out =
			    (struct event){handle_of(HANDLE_DEVICE, card, NO_INSTANCE, NO_INSTANCE),
			                   EVENT_XID, (uint32_t)xid, NO_INSTANCE, NO_INSTANCE};
			return NVML_SUCCESS;
		}
		REQUIRE(link_now() < end, TIMEOUT);
	}
}
