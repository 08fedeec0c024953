#include "cuda/memory/graph_memory.h"

#include "cuda/driver/devices.h"
#include "cuda/memory/refusal.h"

static struct {
	pthread_mutex_t mutex;
	struct pool_account *accounts[PAGE_MAX_GPUS]; /* guarded by mutex */
} devices;

ZERO_AFTER_FORK(devices)

static struct pool_account *graph_account(unsigned gpu)
{
	pthread_mutex_lock(&devices.mutex);
	if (!devices.accounts[gpu])
		devices.accounts[gpu] = pool_account_new(NULL, gpu, false);
	struct pool_account *account = devices.accounts[gpu];
	pthread_mutex_unlock(&devices.mutex);

	return account;
}

void graph_growth_end(struct graph_growth *memory)
{
	while (memory->count)
		growth_end(&memory->each[--memory->count]);
}

CUresult graph_growth_begin(struct graph_growth *memory, const struct footprint *need)
{
	struct pool_account *accounts[PAGE_MAX_GPUS];

	for (unsigned gpu = 0; gpu < PAGE_MAX_GPUS; gpu++)
		accounts[gpu] = need->peak[gpu] ? graph_account(gpu) : NULL;
	memory->count = 0;
	memory->covered = true;
	for (unsigned gpu = 0; gpu < PAGE_MAX_GPUS; gpu++) {
		struct growth *growth = &memory->each[memory->count];

		if (!need->peak[gpu])
			continue;
		if (!accounts[gpu] || growth_begin(growth, accounts[gpu], need->peak[gpu],
		                                   need->sum[gpu]) != CUDA_SUCCESS) {
			graph_growth_end(memory);
			return refuse(gpu, need->peak[gpu], "a graph");
		}
		memory->covered &= growth->covered;
		memory->count++;
	}
	return CUDA_SUCCESS;
}

CUresult graph_growth_check(struct graph_growth *memory, const struct footprint *need,
                            bool may_refuse)
{
	CUresult result = CUDA_SUCCESS;

	for (struct growth *growth = memory->each; growth < memory->each + memory->count;
	     growth++) {
		if (growth_fits(growth))
			continue;
		growth_undo(growth);
		if (may_refuse && result == CUDA_SUCCESS)
			result =
			    refuse(growth->charge.gpu, need->peak[growth->charge.gpu], "a graph");
	}
	return result;
}

CUresult cuDeviceGraphMemTrim(CUdevice device)
{
	CUresult result = driver.cuDeviceGraphMemTrim(device);
	unsigned gpu;

	if (result == CUDA_SUCCESS && device_find(device, &gpu) == CUDA_SUCCESS &&
	    graph_account(gpu))
		pool_account_refresh(graph_account(gpu));
	return result;
}
