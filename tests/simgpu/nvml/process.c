/* The lists of processes on a device, with pids as the caller's namespace has them. */
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "nvml.h"

struct process {
	unsigned pid;
	uint64_t memory;
	int instance, compute_instance; /* from the second version on */
	uint64_t protected_memory;      /* only from some drivers: see record_size */
};

struct sample {
	unsigned pid;
	uint64_t time_us;
	unsigned sm, memory, encoder, decoder;
};

/* For each account: the low half of its serial, and the pid that was found for that. */
static uint64_t known_pids[MAX_CARDS][MAX_ACCOUNTS];

static bool in_servers_namespace(void)
{
	static uint64_t own;

	if (!LOAD(own))
		STORE(own, link_inode(AT_FDCWD, "/proc/self/ns/pid") | (uint64_t)1 << 63);
	return LOAD(own) << 1 == node->pid_namespace << 1;
}

/* Each process locks the byte at its serial, and the kernel translates a lock's owner for us. */
static unsigned translate(const struct card *card, const struct account *account, uint64_t serial)
{
	uint64_t *known = &known_pids[card - node->cards][account - card->accounts];
	struct flock lock = {.l_type = F_WRLCK, .l_start = (off_t)serial, .l_len = 1};
	uint64_t entry = LOAD(*known);

	if (entry >> 32 == (uint32_t)serial)
		return (uint32_t)entry;
	/* Asking as a file description makes our own process's lock show too. */
	if (fcntl(node_fd, F_OFD_GETLK, &lock) < 0 || lock.l_type == F_UNLCK || lock.l_pid < 0)
		lock.l_pid = 0;
	STORE(*known, serial << 32 | (uint32_t)lock.l_pid);
	return lock.l_pid;
}

static bool describe(const struct target *target, const struct account *account, unsigned lists,
                     struct process *out)
{
	uint64_t serial = LOAD(account->serial);

	if (!serial || LOAD(account->hidden) || !(account->lists & lists))
		return false;
	*out = (struct process){
	    .pid = in_servers_namespace() ? account->pid : translate(target->card, account, serial),
	    .memory = account_held(account),
	    .instance = account->instance,
	    .compute_instance = account->compute_instance,
	};
	if (target->instance != NO_INSTANCE &&
	    (out->instance != target->instance || out->compute_instance != target->part))
		return false;
	return out->pid && (out->memory || LOAD(account->contexts)) &&
	       LOAD(account->serial) == serial;
}

static nvmlReturn_t list(handle_t handle, unsigned lists, unsigned *count, char *out, size_t size)
{
	struct process process;
	unsigned found = 0;

	OPEN(HANDLE_DEVICE, count && (out || !*count));

	uint64_t ns = LOAD(node->knobs.list_ns);

	__atomic_fetch_add(&card->listings, 1, __ATOMIC_SEQ_CST);
	if (ns)
		STORE(card->locked_until, link_now() + ns);
	link_spin(ns);
	TRY((nvmlReturn_t)LOAD(card->list_error));
	for (uint32_t i = 0, end = LOAD(card->account_count); i < end; i++) {
		if (!describe(&target, &card->accounts[i], lists, &process))
			continue;
		if (LOAD(card->no_process_memory))
			process.memory = UINT64_MAX;
		if (found < *count)
			memcpy(out + found * size, &process, size);
		found++;
	}

	unsigned room = *count, needed = found ? found + LOAD(card->list_growth) : 0;

	*count = room >= found && room < needed ? needed : found;
	return room < needed ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

/* Drivers 535.43 to 535.86 write longer records than their callers have made room for. */
static size_t record_size(void)
{
	bool longer = node && strverscmp(node->version, "535.43") >= 0 &&
	              strverscmp(node->version, "535.87") < 0;

	return longer ? sizeof(struct process) : offsetof(struct process, protected_memory);
}

#define LIST(name, lists, size)                                                                    \
	SAME_AS(list, name, (handle, lists, count, out, size), handle_t handle, unsigned *count,   \
	        char *out)

#define VERSIONS(name, lists)                                                                      \
	LIST(name, lists, offsetof(struct process, instance))                                      \
	LIST(name##_v2, lists, record_size())                                                      \
	LIST(name##_v3, lists, record_size())

VERSIONS(nvmlDeviceGetComputeRunningProcesses, LIST_COMPUTE)
VERSIONS(nvmlDeviceGetGraphicsRunningProcesses, LIST_GRAPHICS)
VERSIONS(nvmlDeviceGetMPSComputeRunningProcesses, LIST_MPS)

API nvmlDeviceGetProcessUtilization(handle_t handle, struct sample *out, unsigned *count,
                                    uint64_t seen_us)
{
	struct process process;
	unsigned found = 0;

	OPEN(HANDLE_DEVICE, count);
	REQUIRE(!LOAD(card->mig_mode), NOT_SUPPORTED);

	uint64_t time_us = LOAD(card->sampled_us);
	unsigned room = out ? *count : 0;

	REQUIRE(time_us > seen_us, NOT_FOUND);
	for (uint32_t i = 0, end = LOAD(card->account_count); i < end; i++) {
		unsigned sm = LOAD(card->accounts[i].utilization);

		if (sm && describe(&target, &card->accounts[i], ~0U, &process) && found++ < room)
			out[found - 1] =
			    (struct sample){.pid = process.pid, .time_us = time_us, .sm = sm};
	}
	REQUIRE(found, NOT_FOUND);
	if (LOAD(card->garbage) && found++ < room)
		out[found - 1] =
		    (struct sample){.time_us = time_us, .sm = 0xdeadbeef, .memory = ~0U};
	if (out && LOAD(card->sample_growth))
		found = room + LOAD(card->sample_growth);
	*count = found;
	return found > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

API nvmlSystemGetProcessName(unsigned pid, char *out, unsigned size)
{
	char path[32];

	TRY(check_started());
	REQUIRE(out && size, INVALID_ARGUMENT);
	(void)snprintf(path, sizeof(path), "/proc/%u/cmdline", pid);

	int fd = open(path, O_RDONLY | O_CLOEXEC);

	REQUIRE(fd >= 0, NOT_FOUND);

	ssize_t length = read(fd, out, size - 1);

	close(fd);
	REQUIRE(length > 0, NOT_FOUND);
	out[length] = '\0';
	return NVML_SUCCESS;
}
