/*
 * A tenant sees its own processes. The driver fills the caller's array, and we take the others out,
 * so a caller that asks how much room it needs may be told of more than it then gets.
 */
#include "common/slots.h"
#include "common/usage.h"
#include "nvml/nvml.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* An array that the driver has filled. */
struct records {
	void *first;
	unsigned *count;
	size_t size;
};

static void *record_at(struct records records, unsigned index)
{
	return (char *)records.first + index * records.size;
}

static bool driver_is_from(const char *release)
{
	char version[NVML_SYSTEM_DRIVER_VERSION_BUFFER_SIZE];

	return driver.nvmlSystemGetDriverVersion(version, sizeof(version)) == NVML_SUCCESS &&
	       strverscmp(version, release) >= 0;
}

/* Before driver 535.113, NVML names processes by their pids on the host. */
static bool pids_are_ours(void)
{
	const uint64_t host_namespace = 0xeffffffc; /* the kernel's PROC_PID_INIT_INO */

	return pid_namespace() == host_namespace || driver_is_from("535.113");
}

/* The pid of the process in a slot, or 0 if it has none that this process could name. */
static uint32_t pid_in(unsigned slot, uint64_t namespace)
{
	return LOAD(slot_at(slot)->pid_namespace) == namespace ? LOAD(slot_at(slot)->pid) : 0;
}

static bool is_own(uint32_t pid, uint64_t namespace)
{
	char path[32];

	for (unsigned slot = 0; pid && slot < slots_used(); slot++)
		if (pid_in(slot, namespace) == pid)
			return true;

	/* One that only draws has no slot. A share at a fixed path has a mount namespace of its
	 * own. */
	(void)snprintf(path, sizeof(path), "/proc/%u/ns/mnt", pid);

	uint64_t mounts = *SHARE_FOLDER == '/' ? inode_of(path) : 0;

	return mounts && mounts == inode_of("/proc/self/ns/mnt");
}

static void keep_own(struct records records, size_t pid_offset)
{
	unsigned count = records.first && pids_are_ours() ? *records.count : 0;
	uint64_t namespace = pid_namespace();

	slots_clear_dead();
	*records.count = 0;
	for (unsigned i = 0; i < count; i++) {
		const char *record = record_at(records, i);

		if (is_own(*(const uint32_t *)(record + pid_offset), namespace))
			memmove(record_at(records, (*records.count)++), record, records.size);
	}
}

/* Where NVML's pids mean nothing here, the slots say who uses CUDA. NVML has listed at least those.
 */
static void write_from_slots(struct records records, unsigned room, unsigned gpu)
{
	uint64_t namespace = pid_namespace();

	for (unsigned slot = 0; slot < slots_used() && *records.count < room; slot++) {
		nvmlProcessInfo_v1_t process = {pid_in(slot, namespace), usage_of_slot(gpu, slot)};

		if (process.pid && process.usedGpuMemory)
			memcpy(record_at(records, (*records.count)++), &process, sizeof(process));
	}
}

static nvmlReturn_t show_own(nvmlDevice_t device, nvmlReturn_t result, struct records records,
                             bool compute)
{
	unsigned gpu;

	if (result != NVML_SUCCESS || (result = find_gpu(device, &gpu)) != NVML_SUCCESS ||
	    share.is_bare)
		return result;

	unsigned listed = *records.count;

	keep_own(records, offsetof(nvmlProcessInfo_v1_t, pid));
	if (gpu == OUTSIDE || !records.first)
		return result;
	if (compute && !pids_are_ours())
		write_from_slots(records, listed, gpu);

	uint64_t left = memory_for_processes(gpu);

	for (unsigned i = 0; i < *records.count; i++) {
		nvmlProcessInfo_v1_t *process = record_at(records, i);

		/* All ones means that NVML does not know. */
		if (process->usedGpuMemory == UINT64_MAX)
			continue;
		process->usedGpuMemory = least(process->usedGpuMemory, left);
		left -= process->usedGpuMemory;
	}
	return result;
}

/* Drivers 535.43 to 535.86 write longer records than their header says. */
static size_t size_of_v2(void)
{
	bool longer = driver_is_from("535.43") && !driver_is_from("535.87");

	return longer ? sizeof(nvmlProcessDetail_v1_t) : sizeof(nvmlProcessInfo_v2_t);
}

/* NOLINTBEGIN(bugprone-macro-parentheses): record is a type. */
#define LIST(name, record, size, compute)                                                          \
	nvmlReturn_t name(nvmlDevice_t device, unsigned *count, record *out)                       \
	{                                                                                          \
		nvmlReturn_t result = driver.name(device, count, out);                             \
		return show_own(device, result, (struct records){out, count, size}, compute);      \
	}
/* NOLINTEND(bugprone-macro-parentheses) */
#define LISTS(name, compute)                                                                       \
	LIST(name, nvmlProcessInfo_v1_t, sizeof(nvmlProcessInfo_v1_t), compute)                    \
	LIST(name##_v2, nvmlProcessInfo_v2_t, size_of_v2(), compute)                               \
	LIST(name##_v3, nvmlProcessInfo_v2_t, size_of_v2(), compute)

LISTS(nvmlDeviceGetComputeRunningProcesses, true)
LISTS(nvmlDeviceGetGraphicsRunningProcesses, false)
LISTS(nvmlDeviceGetMPSComputeRunningProcesses, false)

nvmlReturn_t nvmlDeviceGetRunningProcessDetailList(nvmlDevice_t device,
                                                   nvmlProcessDetailList_v1_t *list)
{
	nvmlReturn_t result = driver.nvmlDeviceGetRunningProcessDetailList(device, list);

	if (result != NVML_SUCCESS)
		return result;

	struct records records = {list->procArray, &list->numProcArrayEntries,
	                          sizeof(*list->procArray)};

	return show_own(device, result, records, list->mode == 0);
}

/* As NVML does, this says NOT_FOUND when there is no sample. */
static nvmlReturn_t show_own_samples(struct records records, size_t pid_offset)
{
	if (!open_share())
		return NVML_ERROR_NO_PERMISSION;
	if (share.is_bare)
		return NVML_SUCCESS;
	if (records.first)
		keep_own(records, pid_offset);
	return *records.count ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t device,
                                             nvmlProcessUtilizationSample_t *out, unsigned *count,
                                             unsigned long long since)
{
	nvmlReturn_t result = driver.nvmlDeviceGetProcessUtilization(device, out, count, since);

	if (result != NVML_SUCCESS)
		return result;
	return show_own_samples((struct records){out, count, sizeof(*out)},
	                        offsetof(nvmlProcessUtilizationSample_t, pid));
}

nvmlReturn_t nvmlDeviceGetProcessesUtilizationInfo(nvmlDevice_t device,
                                                   nvmlProcessesUtilizationInfo_v1_t *info)
{
	nvmlReturn_t result = driver.nvmlDeviceGetProcessesUtilizationInfo(device, info);

	if (result != NVML_SUCCESS)
		return result;

	struct records records = {info->procUtilArray, &info->processSamplesCount,
	                          sizeof(*info->procUtilArray)};

	return show_own_samples(records, offsetof(nvmlProcessUtilizationInfo_v1_t, pid));
}

/* Adds a process's latest sample to `sum`. NVML pads its answer with garbage. */
static void add_process(nvmlUtilization_t *sum, uint32_t pid,
                        const nvmlProcessUtilizationSample_t *samples, unsigned count)
{
	nvmlProcessUtilizationSample_t latest = {0};

	for (unsigned i = 0; i < count; i++)
		if (samples[i].pid == pid && samples[i].smUtil <= 100 &&
		    samples[i].memUtil <= 100 && samples[i].timeStamp >= latest.timeStamp)
			latest = samples[i];
	sum->gpu += latest.smUtil;
	sum->memory += latest.memUtil;
}

/* Returns false if NVML cannot tell the share's processes from others. */
static bool share_utilisation(nvmlDevice_t device, nvmlUtilization_t *sum)
{
	/* NVML takes a sample every 1/6 to 1 s, and stamps it in microseconds since the epoch. */
	const unsigned long long since = (time(NULL) - 2) * 1000000ULL;
	const uint64_t namespace = pid_namespace();
	unsigned count = 2 * PAGE_SLOTS;
	nvmlProcessUtilizationSample_t *samples = calloc(count, sizeof(*samples));
	nvmlReturn_t result =
	    samples && pids_are_ours()
		? driver.nvmlDeviceGetProcessUtilization(device, samples, &count, since)
		: NVML_ERROR_NO_PERMISSION;

	for (unsigned slot = 0; result == NVML_SUCCESS && slot < slots_used(); slot++) {
		uint32_t pid = pid_in(slot, namespace);

		if (pid)
			add_process(sum, pid, samples, count);
	}
	free(samples);
	return result == NVML_SUCCESS || result == NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *rates)
{
	nvmlUtilization_t own = {0};
	unsigned gpu;
	nvmlReturn_t result = find_gpu(device, &gpu);

	if (result == NVML_SUCCESS)
		result = driver.nvmlDeviceGetUtilizationRates(device, rates);
	if (result == NVML_SUCCESS && gpu != OUTSIDE && share_utilisation(device, &own)) {
		rates->gpu = (unsigned)least(rates->gpu, own.gpu);
		rates->memory = (unsigned)least(rates->memory, own.memory);
	}
	return result;
}
