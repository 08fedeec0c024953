#include "driver.h"

/* Objects that no context owns are listed too, so that a leak checker can reach them. */
static struct objects unowned, unused[KINDS];

void *host_alloc(size_t size)
{
	void *memory = calloc(1, size);

	if (!memory)
		abort();
	return memory;
}

void *host_grow(void *old, size_t count, size_t size)
{
	void *memory = realloc(old, count * size);

	if (!memory)
		abort();
	return memory;
}

void *object_new(enum kind kind, size_t size, struct context *context)
{
	struct object *object = LIST_FIRST(&unused[kind]);
	struct objects *owner = context ? &context->objects : &unowned;

	if (object) {
		LIST_REMOVE(object, link);
		memset(object, 0, size);
	} else {
		object = host_alloc(size);
	}
	object->magic = KIND_MAGIC + kind;
	object->context = context;
	LIST_INSERT_HEAD(owner, object, link);
	return object;
}

void object_free(void *object)
{
	struct object *head = object;

	LIST_REMOVE(head, link);
	LIST_INSERT_HEAD(&unused[head->magic - KIND_MAGIC], head, link);
	head->magic = 0;
}
