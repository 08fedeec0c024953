/* MIG mode and GPU instances. */
#include <stdio.h>

#include "mig.h"

struct profile_info {
	unsigned id, p2p, slices, count, sms, engines[5];
	uint64_t memory_mib;
};

struct profile_info_v2 {
	unsigned version, id, p2p, slices, count, sms, engines[5];
	uint64_t memory_mib;
	char name[96];
};

struct profile_info_v3 {
	unsigned version, id, slices, count, sms, engines[5];
	uint64_t memory_mib;
	char name[96];
	unsigned capabilities;
};

struct instance_info {
	handle_t device;
	unsigned id, profile_id;
	struct placement placement;
};

enum { PROFILE_KINDS = 0x12 };

#define OPEN_MIG_CARD(valid)                                                                       \
	OPEN_CARD(valid);                                                                          \
	REQUIRE(LOAD(card->mig_mode), NOT_SUPPORTED)

API nvmlDeviceGetMigMode(handle_t handle, unsigned *current, unsigned *pending)
{
	OPEN_CARD(current && pending);
	REQUIRE(card->profile_count, NOT_SUPPORTED);
	*current = LOAD(card->mig_mode);
	*pending = LOAD(card->mig_pending);
	return NVML_SUCCESS;
}

API nvmlDeviceSetMigMode(handle_t handle, unsigned mode, nvmlReturn_t *activation)
{
	struct message message = {.verb = ASK_MIG_MODE, .words = {mode}};

	OPEN_CARD(mode <= 1 && activation);
	REQUIRE(card->profile_count, NOT_SUPPORTED);

	nvmlReturn_t result = ask(card, &message);

	*activation = result ? result : (nvmlReturn_t)message.words[0];
	return result;
}

static nvmlReturn_t find_profile(const struct card *card, unsigned key, bool by_id,
                                 const struct profile **out)
{
	for (*out = card->profiles; *out < card->profiles + card->profile_count; ++*out)
		if ((by_id ? (*out)->id : (*out)->kind) == key)
			return NVML_SUCCESS;
	return !by_id && key < PROFILE_KINDS ? NVML_ERROR_NOT_SUPPORTED
	                                     : NVML_ERROR_INVALID_ARGUMENT;
}

/* OPEN_MIG_CARD, for a call that names a profile by its `id`, which is then `profile`. */
#define OPEN_PROFILE(valid)                                                                        \
	const struct profile *profile;                                                             \
	OPEN_MIG_CARD(valid);                                                                      \
	TRY(find_profile(card, id, true, &profile))

#define PROFILE_FIELDS(p)                                                                          \
	.id = (p)->id, .slices = (p)->slices, .count = (p)->count, .sms = (p)->sms,                \
	.engines = {(p)->slices}, .memory_mib = (p)->memory / MIB

API nvmlDeviceGetGpuInstanceProfileInfo(handle_t handle, unsigned kind, struct profile_info *out)
{
	const struct profile *profile;

	OPEN_MIG_CARD(out);
	TRY(find_profile(card, kind, false, &profile));
	*out = (struct profile_info){PROFILE_FIELDS(profile)};
	return NVML_SUCCESS;
}

static nvmlReturn_t get_named_profile(handle_t handle, unsigned key, bool by_id, void *out)
{
	const struct profile *profile;
	struct profile_info_v2 *v2 = out;
	struct profile_info_v3 *v3 = out;

	OPEN_MIG_CARD(out);
	TRY(find_profile(card, key, by_id, &profile));
	if (v2->version == STRUCT_VERSION(*v2, 2)) {
		*v2 = (struct profile_info_v2){v2->version, PROFILE_FIELDS(profile)};
		(void)snprintf(v2->name, sizeof(v2->name), "MIG %s", profile->name);
		return NVML_SUCCESS;
	}
	REQUIRE(v3->version == STRUCT_VERSION(*v3, 3), ARGUMENT_VERSION_MISMATCH);
	*v3 = (struct profile_info_v3){v3->version, PROFILE_FIELDS(profile)};
	(void)snprintf(v3->name, sizeof(v3->name), "MIG %s", profile->name);
	return NVML_SUCCESS;
}

SAME_AS(get_named_profile, nvmlDeviceGetGpuInstanceProfileInfoV, (handle, kind, false, out),
        handle_t handle, unsigned kind, void *out)
SAME_AS(get_named_profile, nvmlDeviceGetGpuInstanceProfileInfoByIdV, (handle, id, true, out),
        handle_t handle, unsigned id, void *out)

/* These are all that the profile can ever have, whether or not they are free. */
API nvmlDeviceGetGpuInstancePossiblePlacements_v2(handle_t handle, unsigned id,
                                                  struct placement *out, unsigned *count)
{
	OPEN_PROFILE(count);
	REQUIRE(!(LOAD(card->no_placements) >> (profile - card->profiles) & 1), NOT_SUPPORTED);
	*count = list_placements(profile->starts, profile->size, out);
	return NVML_SUCCESS;
}

SAME_AS(nvmlDeviceGetGpuInstancePossiblePlacements_v2, nvmlDeviceGetGpuInstancePossiblePlacements,
        (handle, id, out, count), handle_t handle, unsigned id, struct placement *out,
        unsigned *count)

API nvmlDeviceGetGpuInstanceRemainingCapacity(handle_t handle, unsigned id, unsigned *count)
{
	uint32_t taken = 0, allowed;

	OPEN_PROFILE(count);
	allowed = profile->count;
	for (target.instance = 0; target.instance < MAX_INSTANCES; target.instance++) {
		if (!LOAD(card->instances[target.instance].live))
			continue;
		taken |=
		    slices_at(card->instances[target.instance].start, profile_of(&target)->size);
		allowed -= profile_of(&target) == profile;
	}
	*count = count_free(profile->starts, profile->size, taken);
	*count = *count < allowed ? *count : allowed;
	return NVML_SUCCESS;
}

static nvmlReturn_t create(handle_t handle, unsigned id, const struct placement *at, handle_t *out)
{
	OPEN_PROFILE(out);
	REQUIRE(!at || at->size == profile->size, INVALID_ARGUMENT);

	struct message message = {.verb = ASK_CREATE_INSTANCE,
	                          .words = {profile - card->profiles, at ? at->start : UINT64_MAX}};

	TRY(ask(card, &message));
	*out = handle_of(HANDLE_INSTANCE, card, (int)message.words[0], NO_INSTANCE);
	return NVML_SUCCESS;
}

SAME_AS(create, nvmlDeviceCreateGpuInstance, (handle, id, NULL, out), handle_t handle, unsigned id,
        handle_t *out)
SAME_AS(create, nvmlDeviceCreateGpuInstanceWithPlacement, (handle, id, at, out), handle_t handle,
        unsigned id, const struct placement *at, handle_t *out)

API nvmlGpuInstanceDestroy(handle_t handle)
{
	OPEN(HANDLE_INSTANCE, true);
	return ask(card,
	           &(struct message){.verb = ASK_DESTROY_INSTANCE, .words = {target.instance}});
}

API nvmlDeviceGetGpuInstances(handle_t handle, unsigned id, handle_t *out, unsigned *count)
{
	OPEN_PROFILE(out && count);
	*count = 0;
	for (target.instance = 0; target.instance < MAX_INSTANCES; target.instance++)
		if (LOAD(card->instances[target.instance].live) && profile_of(&target) == profile &&
		    *count < profile->count)
			out[(*count)++] =
			    handle_of(HANDLE_INSTANCE, card, target.instance, NO_INSTANCE);
	return NVML_SUCCESS;
}

API nvmlDeviceGetGpuInstanceById(handle_t handle, unsigned id, handle_t *out)
{
	OPEN_MIG_CARD(out);
	REQUIRE(id < MAX_INSTANCES && LOAD(card->instances[id].live), NOT_FOUND);
	*out = handle_of(HANDLE_INSTANCE, card, (int)id, NO_INSTANCE);
	return NVML_SUCCESS;
}

API nvmlGpuInstanceGetInfo(handle_t handle, struct instance_info *out)
{
	OPEN(HANDLE_INSTANCE, out);
	*out = (struct instance_info){
	    .device = handle_of(HANDLE_DEVICE, card, NO_INSTANCE, NO_INSTANCE),
	    .id = target.instance,
	    .profile_id = profile_of(&target)->id,
	    .placement = {card->instances[target.instance].start, profile_of(&target)->size},
	};
	return NVML_SUCCESS;
}
