/* What common clients ask for and no simulated card has, and the private table of nvidia-smi. */
#include "nvml.h"

enum { TABLE_SLOTS = 400, SLOT_HANDLE_BY_INDEX = 81 };

API nvmlDeviceGetHandleByIndex_v2(unsigned index, handle_t *out);

static nvmlReturn_t unsupported(void)
{
	return NVML_ERROR_NOT_SUPPORTED;
}

API nvmlInternalGetExportTable(const void **out, const void *id UNUSED)
{
	static uintptr_t table[TABLE_SLOTS];

	REQUIRE(out, INVALID_ARGUMENT);
	for (int i = 1; i < TABLE_SLOTS; i++)
		table[i] = i == SLOT_HANDLE_BY_INDEX ? (uintptr_t)nvmlDeviceGetHandleByIndex_v2
		                                     : (uintptr_t)unsupported;
	table[0] = sizeof(table);
	*out = table;
	return NVML_SUCCESS;
}

#define UNSUPPORTED(name) SAME_AS(unsupported, nvml##name, (), void)
#include "unsupported.def"
