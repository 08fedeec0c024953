#include "cuda/graph_memory.h"

#include "cuda/devices.h"

#include <string.h>

static struct {
	pthread_mutex_t mutex;
	struct reservoir *reservoirs[PAGE_MAX_GPUS]; /* guarded by mutex */
} devices;

AFTER_FORK(forget_graph_memory)
{
	memset(&devices, 0, sizeof(devices));
}

static struct reservoir *reservoir_of(unsigned gpu)
{
	pthread_mutex_lock(&devices.mutex);
	if (!devices.reservoirs[gpu])
		devices.reservoirs[gpu] = reservoir_new(NULL, gpu, false);
	struct reservoir *reservoir = devices.reservoirs[gpu];
	pthread_mutex_unlock(&devices.mutex);

	return reservoir;
}

void draws_end(struct draws *draws)
{
	while (draws->count)
		draw_end(&draws->each[--draws->count]);
}

CUresult draws_begin(struct draws *draws, const struct footprint *need)
{
	struct reservoir *reservoirs[PAGE_MAX_GPUS];

	for (unsigned gpu = 0; gpu < PAGE_MAX_GPUS; gpu++)
		reservoirs[gpu] = need->peak[gpu] ? reservoir_of(gpu) : NULL;
	draws->count = 0;
	draws->covered = true;
	for (unsigned gpu = 0; gpu < PAGE_MAX_GPUS; gpu++) {
		struct draw *draw = &draws->each[draws->count];

		if (!need->peak[gpu])
			continue;
		if (!reservoirs[gpu] || draw_begin(draw, reservoirs[gpu], need->peak[gpu],
		                                   need->sum[gpu]) != CUDA_SUCCESS) {
			draws_end(draws);
			return budget_refuse(gpu, need->peak[gpu], "a graph");
		}
		draws->covered &= draw->covered;
		draws->count++;
	}
	return CUDA_SUCCESS;
}

CUresult draws_check(struct draws *draws, const struct footprint *need, bool may_refuse)
{
	CUresult result = CUDA_SUCCESS;

	for (struct draw *draw = draws->each; draw < draws->each + draws->count; draw++) {
		if (draw_fits(draw))
			continue;
		draw_spill(draw);
		if (may_refuse && result == CUDA_SUCCESS)
			result = budget_refuse(draw->charge.gpu, need->peak[draw->charge.gpu],
			                       "a graph");
	}
	return result;
}

CUresult cuDeviceGraphMemTrim(CUdevice device)
{
	CUresult result = driver.cuDeviceGraphMemTrim(device);
	unsigned gpu;

	if (result == CUDA_SUCCESS && device_find(device, &gpu) == CUDA_SUCCESS &&
	    reservoir_of(gpu))
		reservoir_look(reservoir_of(gpu));
	return result;
}
