/*
 * Our libnvidia-ml.so.1: it shows each of the share's GPUs with the share's own memory
 * and utilisation.
 *
 * The real NVML calls its own public functions, and so these hooks. They may
 * nest, because showing a share's report as the share again changes nothing.
 */
#include "common/loader.h"
#include "common/slots.h"
#include "common/usage.h"
#include "nvml/calls.h"
#include "nvml/types.h"

#include <stdlib.h>
#include <string.h>

#define DECLARE(name, ...) EXPORT nvmlReturn_t name(__VA_ARGS__);
HOOKED(DECLARE)

#define FIELD(name, ...) nvmlReturn_t (*(name))(__VA_ARGS__);
static struct {
	HOOKED(FIELD) CALLED(FIELD)
} driver;

static nvmlReturn_t missing(void)
{
	return NVML_ERROR_FUNCTION_NOT_FOUND;
}

#define BIND_HOOKED(name, ...) {#name, &driver.name, (function)(name)},
#define BIND_CALLED(name, ...) {#name, &driver.name, NULL},
__attribute__((constructor)) static void bind_driver(void)
{
	static const struct binding bindings[] = {HOOKED(BIND_HOOKED) CALLED(BIND_CALLED)};

	loader_bind("driver/libnvidia-ml.so", bindings, COUNT_OF(bindings), (function)missing);
}

/* NVML spells a UUID as "GPU-" or "MIG-", and then hexadecimal digits among dashes. */
static bool parse_uuid(const char *text, uint8_t uuid[16])
{
	static const char digits[] = "0123456789abcdef";
	unsigned count = 0;

	for (text = strchr(text, '-'); text && *text; text++) {
		const char *digit = strchr(digits, *text);

		if (*text == '-')
			continue;
		if (!digit || count == 32)
			return false;
		uuid[count / 2] = (uint8_t)(uuid[count / 2] << 4 | (digit - digits));
		count++;
	}
	return count == 32;
}

/* Under `gpu-shared exec` NVML lists the other cards too, and they are left as they are. */
#define OUTSIDE PAGE_MAX_GPUS

/* A card that cannot be told from the others gives an error, and never its own figures. */
static nvmlReturn_t find_gpu(nvmlDevice_t device, unsigned *gpu)
{
	char text[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
	uint8_t uuid[16] = {0};

	if (!share_open())
		return NVML_ERROR_NO_PERMISSION;

	nvmlReturn_t result = driver.nvmlDeviceGetUUID(device, text, sizeof(text));

	if (result == NVML_SUCCESS && !(parse_uuid(text, uuid) && share_find_gpu(uuid, gpu)))
		*gpu = OUTSIDE;
	return result;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory)
{
	unsigned gpu;
	nvmlReturn_t result = find_gpu(device, &gpu);

	if (result == NVML_SUCCESS)
		result = driver.nvmlDeviceGetMemoryInfo(device, memory);
	if (result == NVML_SUCCESS && gpu != OUTSIDE) {
		struct report report = usage_report(gpu, memory->total, memory->free);

		memory->total = report.total;
		memory->free = report.free;
		memory->used = report.total - report.free;
	}
	return result;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory)
{
	unsigned gpu;
	nvmlReturn_t result = find_gpu(device, &gpu);

	if (result == NVML_SUCCESS)
		result = driver.nvmlDeviceGetMemoryInfo_v2(device, memory);
	if (result == NVML_SUCCESS && gpu != OUTSIDE) {
		struct report report = usage_report(gpu, memory->total, memory->free);

		memory->total = report.total;
		memory->free = report.free;
		memory->used = report.used;
		memory->reserved = report.total - report.free - report.used;
	}
	return result;
}

/* Before driver 535.113, NVML names processes by their pids on the host. */
static bool pids_are_ours(uint64_t namespace)
{
	const uint64_t host_namespace = 0xeffffffc; /* the kernel's PROC_PID_INIT_INO */
	char version[NVML_SYSTEM_DRIVER_VERSION_BUFFER_SIZE];

	return namespace == host_namespace ||
	       (driver.nvmlSystemGetDriverVersion(version, sizeof(version)) == NVML_SUCCESS &&
	        strverscmp(version, "535.113") >= 0);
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
	    samples && pids_are_ours(namespace)
		? driver.nvmlDeviceGetProcessUtilization(device, samples, &count, since)
		: NVML_ERROR_NO_PERMISSION;

	for (unsigned i = 0; result == NVML_SUCCESS && i < slots_used(); i++) {
		uint32_t pid = LOAD(slot_at(i)->pid);

		if (pid && LOAD(slot_at(i)->pid_namespace) == namespace)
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
