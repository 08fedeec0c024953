#include "cuda/memory/contexts.h"

#include "common/lock.h"
#include "common/share.h"
#include "common/table.h"
#include "common/usage.h"
#include "cuda/driver/devices.h"
#include "cuda/memory/allocations.h"
#include "cuda/memory/python.h"
#include "cuda/memory/reclaim.h"
#include "cuda/memory/trimmer.h"

static struct {
	struct {
		pthread_mutex_t mutex;
		unsigned count;   /* contexts in the estimate; guarded by mutex */
		bool has_primary; /* written under mutex */
	} gpus[PAGE_MAX_GPUS];
	struct lock lock;
	struct table created; /* handle to id * PAGE_MAX_GPUS + gpu; guarded by lock */
	unsigned last_id;     /* written under lock */
} contexts;

ZERO_AFTER_FORK(contexts)

static bool find_created(CUcontext handle, unsigned *gpu, unsigned *id)
{
	lock(&contexts.lock);
	uint64_t word = table_get(&contexts.created, (uintptr_t)handle).word;
	unlock(&contexts.lock);

	*gpu = word % PAGE_MAX_GPUS;
	*id = (unsigned)(word / PAGE_MAX_GPUS);
	return word != 0;
}

static void remember_created(CUcontext handle, unsigned gpu)
{
	lock(&contexts.lock);
	STORE(contexts.last_id, contexts.last_id % MAX_CONTEXT_ID + 1);
	table_put(&contexts.created, (uintptr_t)handle,
	          (union value){(uint64_t)contexts.last_id * PAGE_MAX_GPUS + gpu});
	unlock(&contexts.lock);
}

/* Programs ask what is free as soon as they have a context, so it is measured first. */
static void count_in(unsigned gpu, bool primary)
{
	account_end_change(gpu, 0);
	account_await_measurement(gpu);
	contexts.gpus[gpu].count++;
	if (primary)
		STORE(contexts.gpus[gpu].has_primary, true);
	if (python_find())
		trimmer_start(gpu);
}

/* A primary context made through the driver's private tables is too late to refuse. */
__attribute__((cold)) static void adopt_primary(unsigned gpu)
{
	pthread_mutex_lock(&contexts.gpus[gpu].mutex);
	if (!contexts.gpus[gpu].has_primary && primary_is_active(gpu) && account_open()) {
		account_begin_change(gpu, LOAD(share.limits->gpus[gpu].context_cost));
		count_in(gpu, true);
	}
	pthread_mutex_unlock(&contexts.gpus[gpu].mutex);
}

CUresult context_current(struct charge *charge)
{
	CUcontext handle;
	CUdevice device;

	*charge = (struct charge){.context = PRIMARY};
	if (LOAD(contexts.last_id) && driver.cuCtxGetCurrent(&handle) == CUDA_SUCCESS &&
	    find_created(handle, &charge->gpu, &charge->context))
		return CUDA_SUCCESS;

	CUresult result = driver.cuCtxGetDevice(&device);

	if (result == CUDA_SUCCESS)
		result = device_admit(device, &charge->gpu);
	if (result == CUDA_SUCCESS && !LOAD(contexts.gpus[charge->gpu].has_primary))
		adopt_primary(charge->gpu);
	return result;
}

CUresult context_making(struct change *change, CUdevice device, bool primary)
{
	*change = (struct change){.context = primary ? PRIMARY : MAX_CONTEXT_ID};

	CUresult result = device_admit(device, &change->gpu);

	if (result != CUDA_SUCCESS)
		return result;
	if (primary && !LOAD(contexts.gpus[change->gpu].has_primary))
		adopt_primary(change->gpu);
	pthread_mutex_lock(&contexts.gpus[change->gpu].mutex);
	if (primary && contexts.gpus[change->gpu].has_primary)
		return CUDA_SUCCESS;
	result = budget_reserve_context(change->gpu, &change->cost);
	change->begun = result == CUDA_SUCCESS;
	if (!change->begun)
		pthread_mutex_unlock(&contexts.gpus[change->gpu].mutex);
	return result;
}

CUresult context_made(struct change *change, CUresult result, const CUcontext *handle)
{
	if (change->begun && result == CUDA_SUCCESS) {
		if (change->context != PRIMARY)
			remember_created(*handle, change->gpu);
		count_in(change->gpu, change->context == PRIMARY);
	} else if (change->begun) {
		account_end_change(change->gpu, change->cost);
	}
	pthread_mutex_unlock(&contexts.gpus[change->gpu].mutex);
	return result;
}

/* The caller holds the GPU's mutex. */
static void begin_ending(const struct change *change)
{
	reclaim_abandon(change->gpu, change->context);
	account_enter(change->gpu, BUSY_CALL);
	account_begin_change(change->gpu, 0);
}

bool context_ending(struct change *change, CUcontext handle)
{
	if (!find_created(handle, &change->gpu, &change->context))
		return false;
	pthread_mutex_lock(&contexts.gpus[change->gpu].mutex);
	begin_ending(change);
	return true;
}

bool primary_ending(struct change *change, unsigned gpu)
{
	*change = (struct change){.gpu = gpu, .context = PRIMARY};
	pthread_mutex_lock(&contexts.gpus[gpu].mutex);
	if (!contexts.gpus[gpu].has_primary) {
		pthread_mutex_unlock(&contexts.gpus[gpu].mutex);
		return false;
	}
	begin_ending(change);
	return true;
}

/* Returns the context's part of the unseen memory: an equal one, for all we know. */
static uint64_t count_out(const struct change *change, CUcontext handle)
{
	unsigned *count = &contexts.gpus[change->gpu].count;

	if (change->context == PRIMARY) {
		STORE(contexts.gpus[change->gpu].has_primary, false);
	} else {
		lock(&contexts.lock);
		table_take(&contexts.created, (uintptr_t)handle);
		unlock(&contexts.lock);
	}
	return *count ? account_unseen(change->gpu) / (*count)-- : 0;
}

void context_ended(struct change *change, CUcontext handle, enum fate fate)
{
	unsigned gpu = change->gpu;

	if (fate != SURVIVED) {
		allocations_release_context(gpu, change->context);
		reclaim_refresh();
	}
	account_end_change(gpu, fate == DESTROYED ? count_out(change, handle) : 0);
	account_leave(gpu, BUSY_CALL);
	if (fate != SURVIVED && contexts.gpus[gpu].count)
		account_await_measurement(gpu);
	pthread_mutex_unlock(&contexts.gpus[gpu].mutex);
}
