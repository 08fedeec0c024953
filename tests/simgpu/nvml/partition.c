/* Compute instances, and the MIG devices that they appear as. */
#include <stdio.h>

#include "mig.h"

struct part_profile {
	unsigned id, slices, count, sms, engines[5];
};

struct part_profile_v2 {
	unsigned version;
	struct part_profile profile;
	char name[96];
	unsigned capabilities; /* from the third version on */
};

struct part_info {
	handle_t device, instance;
	unsigned id, profile_id;
	struct placement placement; /* from the second version on */
};

struct attributes {
	unsigned sms, engines[5], instance_slices, part_slices;
	uint64_t memory_mib;
};

enum { PART_KINDS = 9 };

/* A compute instance's profile id is NVML's enum value. */
static nvmlReturn_t find_shape(const struct target *target, unsigned id, struct part_profile *out,
                               uint32_t *starts)
{
	static const unsigned sizes[PART_KINDS] = {1, 2, 3, 4, 7};
	const struct profile *whole = profile_of(target);

	REQUIRE(id < PART_KINDS, INVALID_ARGUMENT);

	unsigned size = sizes[id], step = size == 3 ? 4 : size;

	REQUIRE(size && size <= whole->slices && (size != 3 || whole->slices != 4), NOT_SUPPORTED);
	*starts = 0;
	for (unsigned start = 0; start + size <= whole->slices; start += step)
		*starts |= 1U << start;
	*out = (struct part_profile){id,
	                             size,
	                             __builtin_popcount(*starts),
	                             whole->sms * size / whole->slices,
	                             {whole->slices}};
	return NVML_SUCCESS;
}

/* Opens a GPU instance, for a call that names a profile by `id`, which is then `shape`. */
#define OPEN_SHAPE(valid)                                                                          \
	struct part_profile shape;                                                                 \
	uint32_t starts;                                                                           \
	OPEN(HANDLE_INSTANCE, valid);                                                              \
	TRY(find_shape(&target, id, &shape, &starts))

API nvmlGpuInstanceGetComputeInstanceProfileInfo(handle_t handle, unsigned id, unsigned engines,
                                                 struct part_profile *out)
{
	OPEN_SHAPE(out && !engines);
	*out = shape;
	return NVML_SUCCESS;
}

API nvmlGpuInstanceGetComputeInstanceProfileInfoV(handle_t handle, unsigned id, unsigned engines,
                                                  struct part_profile_v2 *out)
{
	OPEN_SHAPE(out && !engines);
	if (out->version == STRUCT_VERSION(*out, 3))
		out->capabilities = 0;
	else
		REQUIRE(out->version == (offsetof(struct part_profile_v2, capabilities) | 2 << 24),
		        ARGUMENT_VERSION_MISMATCH);

	const struct profile *whole = profile_of(&target);

	out->profile = shape;
	if (shape.slices == whole->slices)
		(void)snprintf(out->name, sizeof(out->name), "MIG %s", whole->name);
	else
		(void)snprintf(out->name, sizeof(out->name), "MIG %uc.%s", shape.slices,
		               whole->name);
	return NVML_SUCCESS;
}

API nvmlGpuInstanceGetComputeInstancePossiblePlacements(handle_t handle, unsigned id,
                                                        struct placement *out, unsigned *count)
{
	OPEN_SHAPE(count);
	*count = list_placements(starts, shape.slices, out);
	return NVML_SUCCESS;
}

API nvmlGpuInstanceGetComputeInstanceRemainingCapacity(handle_t handle, unsigned id,
                                                       unsigned *count)
{
	uint32_t taken = 0;

	OPEN_SHAPE(count);
	for (target.part = 0; target.part < MAX_SLICES; target.part++)
		if (LOAD(part_of(&target)->live))
			taken |= slices_at(part_of(&target)->start, part_of(&target)->slices);
	*count = count_free(starts, shape.slices, taken);
	return NVML_SUCCESS;
}

static nvmlReturn_t create(handle_t handle, unsigned id, const struct placement *at, handle_t *out)
{
	OPEN_SHAPE(out);
	REQUIRE(!at ||
	            (at->size == shape.slices && at->start < MAX_SLICES && starts >> at->start & 1),
	        INVALID_ARGUMENT);

	struct message message = {
	    .verb = ASK_CREATE_PART,
	    .words = {target.instance, id, shape.slices, at ? 1U << at->start : starts}};

	TRY(ask(card, &message));
	*out = handle_of(HANDLE_PART, card, target.instance, (int)message.words[0]);
	return NVML_SUCCESS;
}

SAME_AS(create, nvmlGpuInstanceCreateComputeInstance, (handle, id, NULL, out), handle_t handle,
        unsigned id, handle_t *out)
SAME_AS(create, nvmlGpuInstanceCreateComputeInstanceWithPlacement, (handle, id, at, out),
        handle_t handle, unsigned id, const struct placement *at, handle_t *out)

API nvmlComputeInstanceDestroy(handle_t handle)
{
	OPEN(HANDLE_PART, true);
	return ask(card, &(struct message){.verb = ASK_DESTROY_PART,
	                                   .words = {target.instance, target.part}});
}

API nvmlGpuInstanceGetComputeInstances(handle_t handle, unsigned id, handle_t *out, unsigned *count)
{
	OPEN_SHAPE(out && count);
	*count = 0;
	for (target.part = 0; target.part < MAX_SLICES; target.part++)
		if (LOAD(part_of(&target)->live) && part_of(&target)->kind == id &&
		    *count < shape.count)
			out[(*count)++] =
			    handle_of(HANDLE_PART, card, target.instance, target.part);
	return NVML_SUCCESS;
}

API nvmlGpuInstanceGetComputeInstanceById(handle_t handle, unsigned id, handle_t *out)
{
	OPEN(HANDLE_INSTANCE, out);
	REQUIRE(id < MAX_SLICES && LOAD(card->instances[target.instance].parts[id].live),
	        NOT_FOUND);
	*out = handle_of(HANDLE_PART, card, target.instance, (int)id);
	return NVML_SUCCESS;
}

static nvmlReturn_t get_info(handle_t handle, void *out, size_t size)
{
	OPEN(HANDLE_PART, out);

	struct part_info info = {
	    .device = handle_of(HANDLE_DEVICE, card, NO_INSTANCE, NO_INSTANCE),
	    .instance = handle_of(HANDLE_INSTANCE, card, target.instance, NO_INSTANCE),
	    .id = target.part,
	    .profile_id = part_of(&target)->kind,
	    .placement = {part_of(&target)->start, part_of(&target)->slices},
	};

	memcpy(out, &info, size);
	return NVML_SUCCESS;
}

SAME_AS(get_info, nvmlComputeInstanceGetInfo, (handle, out, offsetof(struct part_info, placement)),
        handle_t handle, void *out)
SAME_AS(get_info, nvmlComputeInstanceGetInfo_v2, (handle, out, sizeof(struct part_info)),
        handle_t handle, void *out)

bool partition_at(struct card *card, unsigned index, struct target *out)
{
	out->card = card;
	for (out->instance = 0; out->instance < MAX_INSTANCES; out->instance++)
		for (out->part = 0; out->part < MAX_SLICES; out->part++)
			if (LOAD(part_of(out)->live) &&
			    link_may_use_partition(card, out->instance, out->part) && !index--)
				return true;
	return false;
}

static unsigned most_partitions(const struct card *card)
{
	return card->profile_count ? card->profiles[0].count : 0;
}

API nvmlDeviceGetMaxMigDeviceCount(handle_t handle, unsigned *count)
{
	OPEN_CARD(count);
	*count = most_partitions(card);
	return NVML_SUCCESS;
}

API nvmlDeviceGetMigDeviceHandleByIndex(handle_t handle, unsigned index, handle_t *out)
{
	OPEN_CARD(out);
	REQUIRE(card->profile_count, NOT_SUPPORTED);
	REQUIRE(index < most_partitions(card), INVALID_ARGUMENT);
	REQUIRE(partition_at(card, index, &target), NOT_FOUND);
	*out = handle_of(HANDLE_DEVICE, card, target.instance, target.part);
	return NVML_SUCCESS;
}

API nvmlDeviceIsMigDeviceHandle(handle_t handle, unsigned *out)
{
	OPEN(HANDLE_DEVICE, out);
	*out = target.instance != NO_INSTANCE;
	return NVML_SUCCESS;
}

#define MIG_DEVICE_GETTER(name, type, ...)                                                         \
	API name(handle_t handle, __typeof__(type) *out)                                           \
	{                                                                                          \
		OPEN(HANDLE_DEVICE, out);                                                          \
		REQUIRE(target.instance != NO_INSTANCE, NOT_SUPPORTED);                            \
		*out = (__VA_ARGS__);                                                              \
		return NVML_SUCCESS;                                                               \
	}

static struct attributes attributes_of(const struct target *target)
{
	const struct profile *whole = profile_of(target);
	unsigned slices = part_of(target)->slices;

	return (struct attributes){whole->sms * slices / whole->slices,
	                           {whole->slices},
	                           whole->slices,
	                           slices,
	                           whole->memory / MIB};
}

MIG_DEVICE_GETTER(nvmlDeviceGetGpuInstanceId, int, target.instance)
MIG_DEVICE_GETTER(nvmlDeviceGetComputeInstanceId, int, target.part)
MIG_DEVICE_GETTER(nvmlDeviceGetAttributes_v2, struct attributes, attributes_of(&target))
MIG_DEVICE_GETTER(nvmlDeviceGetDeviceHandleFromMigDeviceHandle, handle_t,
                  handle_of(HANDLE_DEVICE, card, NO_INSTANCE, NO_INSTANCE))
