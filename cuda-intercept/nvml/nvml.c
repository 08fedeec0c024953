#include "nvml/nvml.h"

#include "common/join.h"
#include "common/share.h"
#include "common/usage.h"

#include <string.h>

struct driver driver;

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

static void join_or_go_bare(void)
{
	if (join(NULL, 0, 0) == NO_SHARE)
		share_make_bare(NULL, 0);
}

bool open_share(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	if (JOINS)
		pthread_once(&once, join_or_go_bare);
	return share_open();
}

nvmlReturn_t find_gpu(nvmlDevice_t device, unsigned *gpu)
{
	char text[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
	uint8_t uuid[16] = {0};

	if (!open_share())
		return NVML_ERROR_NO_PERMISSION;

	nvmlReturn_t result = driver.nvmlDeviceGetUUID(device, text, sizeof(text));

	if (result == NVML_SUCCESS && !(parse_uuid(text, uuid) && share_find_gpu(uuid, gpu)))
		*gpu = OUTSIDE;
	return result;
}

#define SAME_REFRESH (100 * MILLISECOND)

static __thread struct {
	uint64_t total;
	int64_t time;
} told[PAGE_MAX_GPUS];

static struct report tell(unsigned gpu, uint64_t card_total, uint64_t card_free)
{
	struct report report = usage_report(gpu, card_total, card_free);

	told[gpu].total = report.total;
	told[gpu].time = now();
	return report;
}

uint64_t memory_for_processes(unsigned gpu)
{
	uint64_t total = usage_report(gpu, UINT64_MAX, 0).total;
	bool just_told = told[gpu].total && now() - told[gpu].time < SAME_REFRESH;

	return just_told ? least(total, told[gpu].total) : total;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory)
{
	unsigned gpu;
	nvmlReturn_t result = find_gpu(device, &gpu);

	if (result == NVML_SUCCESS)
		result = driver.nvmlDeviceGetMemoryInfo(device, memory);
	if (result == NVML_SUCCESS && gpu != OUTSIDE) {
		struct report report = tell(gpu, memory->total, memory->free);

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
		struct report report = tell(gpu, memory->total, memory->free);

		memory->total = report.total;
		memory->free = report.free;
		memory->used = share_is_auto() ? report.total - report.free : report.used;
		memory->reserved = report.total - report.free - memory->used;
	}
	return result;
}
