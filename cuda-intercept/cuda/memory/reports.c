/* The program is told the cap as its total, and as free only what it can have. */
#include "common/share.h"
#include "common/usage.h"
#include "cuda/driver/devices.h"
#include "cuda/memory/contexts.h"
#include "cuda/memory/handles.h"
#include "cuda/memory/reclaim.h"
#include "cuda/memory/refusal.h"

/*
 * A device's own total is the most that the tenant could hold, by borrowing too: allocators size
 * their address ranges by it, and count on being refused before they run out of them.
 * The runtime describes every device at its start, those outside the share too.
 */
static CUresult cap_of(CUdevice device, uint64_t *cap)
{
	unsigned gpu;
	CUresult result = device_find(device, &gpu);

	*cap = result == CUDA_SUCCESS ? share_most(gpu) : UINT64_MAX;
	if (result == CUDA_SUCCESS)
		handles_note_total(gpu, *cap);
	return result == CUDA_ERROR_NOT_PERMITTED && share_open() ? CUDA_SUCCESS : result;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): type is one. */
#define TOTAL(name, type)                                                                          \
	CUresult name(type *total, CUdevice device)                                                \
	{                                                                                          \
		uint64_t cap;                                                                      \
		CUresult result = cap_of(device, &cap);                                            \
		if (result == CUDA_SUCCESS &&                                                      \
		    (result = driver.name(total, device)) == CUDA_SUCCESS)                         \
			*total = (type)least(cap, *total);                                         \
		return result;                                                                     \
	}
/* NOLINTEND(bugprone-macro-parentheses) */
TOTAL(cuDeviceTotalMem_v2, size_t)
TOTAL(cuDeviceTotalMem, unsigned)

static CUresult report_on_current(uint64_t card_total, uint64_t card_free, struct report *report)
{
	struct charge charge;
	CUresult result = context_current(&charge);

	if (result != CUDA_SUCCESS)
		return result;
	refusal_say_held();
	reclaim_refresh();
	*report = usage_report(charge.gpu, card_total, card_free);
	return CUDA_SUCCESS;
}

/* The driver lets a program ask for only one of the two figures. */
CUresult cuMemGetInfo_v2(size_t *free, size_t *total)
{
	struct report report;
	CUresult result = driver.cuMemGetInfo_v2(free, total);

	if (result == CUDA_SUCCESS)
		result = report_on_current(total ? *total : UINT64_MAX, free ? *free : 0, &report);
	if (result == CUDA_SUCCESS && free)
		*free = report.free;
	if (result == CUDA_SUCCESS && total)
		*total = report.total;
	return result;
}

CUresult cuMemGetInfo(unsigned *free, unsigned *total)
{
	struct report report;
	CUresult result = driver.cuMemGetInfo(free, total);

	if (result != CUDA_SUCCESS)
		return result;

	/* A total that has been cut to 32 bits says nothing of the card. */
	result = report_on_current(UINT64_MAX, free ? *free : 0, &report);
	if (result == CUDA_SUCCESS && free)
		*free = (unsigned)report.free;
	if (result == CUDA_SUCCESS && total)
		*total = (unsigned)least(report.total, *total);
	return result;
}
