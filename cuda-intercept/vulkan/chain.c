#include "vulkan/chain.h"

#include "common/lock.h"
#include "common/table.h"

static struct lock records_lock;
static struct table records; /* guarded by records_lock */

ZERO_AFTER_FORK(records_lock)

void *chain_find(const void *head, int type)
{
	VkBaseOutStructure *next = ((const VkBaseOutStructure *)head)->pNext;

	while (next && next->sType != type)
		next = next->pNext;
	return next;
}

const void *chain_take_link(const void *head, int type)
{
	VkLayerDeviceCreateInfo *info = chain_find(head, type);

	while (info && info->function != VK_LAYER_LINK_INFO)
		info = chain_find(info, type);
	if (!info)
		return NULL;

	void **link = info->u; /* both kinds begin with the next */

	info->u = *link;
	return link;
}

static uint64_t key_of(const void *object)
{
	return *(const uintptr_t *)object;
}

bool record_keep(const void *object, void *record)
{
	lock(&records_lock);
	table_keep(&records, key_of(object), record);
	unlock(&records_lock);
	return record_of(object) == record;
}

void *record_of(const void *object)
{
	lock(&records_lock);
	void *record = table_get(&records, key_of(object)).pointer;
	unlock(&records_lock);

	return record;
}

void *record_take(const void *object)
{
	lock(&records_lock);
	void *record = table_take(&records, key_of(object)).pointer;
	unlock(&records_lock);

	return record;
}
