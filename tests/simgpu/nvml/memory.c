/* A device's memory, and the driver's limit on a cgroup's use of it. */
#include <fcntl.h>
#include <sys/vfs.h>

#include "nvml.h"

enum { CGROUP2_MAGIC = 0x63677270 };

struct memory {
	uint64_t total, free, used;
};

struct memory_v2 {
	unsigned version;
	uint64_t total, reserved, free, used;
};

struct limits {
	const char *cgroup;
	uint64_t soft, hard;
	uint64_t used; /* only when getting */
};

API nvmlDeviceGetMemoryInfo_v2(handle_t handle, struct memory_v2 *out)
{
	OPEN(HANDLE_DEVICE, out);
	REQUIRE(out->version == STRUCT_VERSION(*out, 2), ARGUMENT_VERSION_MISMATCH);
	REQUIRE(!LOAD(card->no_device_memory), NOT_SUPPORTED);

	link_spin(LOAD(node->knobs.used_ns));

	bool whole = target.instance == NO_INSTANCE;
	uint64_t used = link_used(card, target.instance);

	out->total = whole ? card->total : profile_of(&target)->memory;
	out->reserved = whole ? card->reserved : 0;
	/* The sum is not taken at one instant, so it may count memory that moved twice. */
	out->used = used < out->total - out->reserved ? used : out->total - out->reserved;
	out->free = out->total - out->reserved - out->used;
	return NVML_SUCCESS;
}

/* Here "used" includes the driver's own. Like the real one, this calls a public function. */
API nvmlDeviceGetMemoryInfo(handle_t handle, struct memory *out)
{
	struct memory_v2 full = {.version = STRUCT_VERSION(full, 2)};

	REQUIRE(out, INVALID_ARGUMENT);
	TRY(nvmlDeviceGetMemoryInfo_v2(handle, &full));
	*out = (struct memory){full.total, full.free, full.used + full.reserved};
	return NVML_SUCCESS;
}

static nvmlReturn_t ask_about_cgroup(handle_t handle, const char *path, struct message *message)
{
	struct statfs mount;

	OPEN_CARD(path);
	REQUIRE(!LOAD(card->mig_mode), NOT_SUPPORTED);
	REQUIRE(statfs(path, &mount) == 0 && mount.f_type == CGROUP2_MAGIC, OPERATING_SYSTEM);
	message->words[0] = link_inode(AT_FDCWD, path);
	return ask(card, message);
}

API nvmlDeviceSetMemoryLimits_v1(handle_t handle, const struct limits *limits)
{
	REQUIRE(limits, INVALID_ARGUMENT);
	return ask_about_cgroup(
	    handle, limits->cgroup,
	    &(struct message){.verb = ASK_SET_LIMIT, .words = {0, limits->soft, limits->hard}});
}

API nvmlDeviceGetMemoryLimits_v1(handle_t handle, struct limits *limits)
{
	struct message message = {.verb = ASK_GET_LIMIT};

	REQUIRE(limits, INVALID_ARGUMENT);
	TRY(ask_about_cgroup(handle, limits->cgroup, &message));
	*limits =
	    (struct limits){limits->cgroup, message.words[0], message.words[1], message.words[2]};
	return NVML_SUCCESS;
}
