#include "cuda/memory/deferred.h"

#include <stdlib.h>

struct deferred {
	struct deferred *next;
	CUdeviceptr address;
	struct allocation allocation;
	CUevent event;
	struct charge event_owner;
};

static struct {
	pthread_mutex_t mutex;
	struct deferred *first; /* written under mutex */
} frees;

ZERO_AFTER_FORK(frees)

bool deferred_add(CUdeviceptr address, struct allocation allocation, CUstream stream,
                  const struct charge *current)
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
	entry->address = address;
	entry->allocation = allocation;
	pthread_mutex_lock(&frees.mutex);
	entry->next = frees.first;
	STORE(frees.first, entry);
	pthread_mutex_unlock(&frees.mutex);
	return true;
}

bool deferred_any(void)
{
	return LOAD(frees.first) != NULL;
}

static bool is_due(const struct deferred *entry, const struct charge *ending)
{
	if (!ending)
		return driver.cuEventQuery(entry->event) != CUDA_ERROR_NOT_READY;
	return (entry->event_owner.gpu == ending->gpu &&
	        entry->event_owner.context == ending->context) ||
	       (entry->allocation.gpu == ending->gpu &&
	        entry->allocation.context == ending->context);
}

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
		allocations_release(entry->address, entry->allocation);
		free(entry);
	}
	pthread_mutex_unlock(&frees.mutex);
}

void deferred_collect(void)
{
	release_due(NULL);
}

void deferred_abandon(unsigned gpu, unsigned context)
{
	release_due(&(struct charge){.gpu = gpu, .context = context});
}
