#include "nvml/nvml.h"

#include "common/share.h"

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

nvmlReturn_t find_gpu(nvmlDevice_t device, unsigned *gpu)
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
