#include "cuda/memory/reclaim.h"

#include "cuda/memory/pool_account.h"

#include <stdlib.h>

/* A plain buffer given to cuMemFreeAsync stays on the card until its stream gets there. */
struct deferred {
	struct deferred *next;
	struct freeing freeing;
	CUevent event;
	struct charge event_owner;
};

static struct {
	pthread_mutex_t mutex;
	struct deferred *first; /* written under mutex */
} frees;

ZERO_AFTER_FORK(frees)

bool reclaim_defer(const struct freeing *freeing, CUstream stream, const struct charge *current)
{
	struct deferred *entry = malloc(sizeof(*entry));

	if (!entry ||
	    driver.cuEventCreate(&entry->event, CU_EVENT_DISABLE_TIMING) != CUDA_SUCCESS) {
		free(entry);
		return false;
	}
	if (driver.cuEventRecord(entry->event, stream) != CUDA_SUCCESS) {
		driver.cuEventDestroy_v2(entry->event);
		free(entry);
		return false;
	}
	entry->event_owner = *current;
	entry->freeing = *freeing;
	pthread_mutex_lock(&frees.mutex);
	entry->next = frees.first;
	STORE(frees.first, entry);
	pthread_mutex_unlock(&frees.mutex);
	return true;
}

static bool is_due(const struct deferred *entry, const struct charge *ending)
{
	if (!ending)
		return driver.cuEventQuery(entry->event) != CUDA_ERROR_NOT_READY;
	return (entry->event_owner.gpu == ending->gpu &&
	        entry->event_owner.context == ending->context) ||
	       (entry->freeing.allocation.gpu == ending->gpu &&
	        entry->freeing.allocation.context == ending->context);
}

/* Releases those of a context that is ending, or else those whose streams have got there. */
static void release_due(const struct charge *ending)
{
	pthread_mutex_lock(&frees.mutex);
	for (struct deferred **link = &frees.first; *link;) {
		struct deferred *entry = *link;

		if (!is_due(entry, ending)) {
			link = &entry->next;
			continue;
		}
		STORE(*link, entry->next);
		driver.cuEventDestroy_v2(entry->event);
		allocations_settle(&entry->freeing, CUDA_SUCCESS);
		free(entry);
	}
	pthread_mutex_unlock(&frees.mutex);
}

void reclaim_abandon(unsigned gpu, unsigned context)
{
	release_due(&(struct charge){.gpu = gpu, .context = context});
}

static bool may_shrink(void)
{
	return pool_accounts_any() || LOAD(frees.first);
}

static void collect(void (*update)(struct pool_account *), unsigned gpu)
{
	if (!may_shrink())
		return;

	CUstreamCaptureMode mode = capture_relax();

	release_due(NULL);
	pool_accounts_each(update, gpu);
	capture_restore(mode);
}

void reclaim_refresh(void)
{
	collect(pool_account_update, EVERY_GPU);
}

void reclaim_idle(unsigned gpu)
{
	collect(pool_account_trim, gpu);
}

void reclaim_after(CUstream stream, unsigned gpu)
{
	if (!may_shrink())
		return;

	CUstreamCaptureMode mode = capture_relax();

	driver.cuStreamSynchronize(stream);
	capture_restore(mode);
	reclaim_idle(gpu);
}
