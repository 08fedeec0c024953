/* Virtual memory: physical allocations, reserved addresses, and mappings between them. */
#include <fcntl.h>
#include <unistd.h>

#include "memory.h"

/* It is freed when its last reference and its last mapping have gone, in whatever order. */
struct physical {
	struct object object;
	CUmemAllocationProp prop;
	struct device *device; /* NULL for host memory */
	uint64_t size, backing;
	unsigned references, mappings;
	/* Once it is exported, the server frees it, when every process has closed its copy of this.
	 */
	int token;
};

struct mapping {
	CUdeviceptr address;
	struct physical *physical;
	LIST_ENTRY(mapping) link;
};

static struct heap reservations = {.kind = HEAP_RESERVED};

static struct physical *physical_new(const CUmemAllocationProp *prop, struct device *device,
                                     uint64_t size)
{
	struct physical *physical = object_new(KIND_PHYSICAL, sizeof(*physical), NULL);

	physical->prop = *prop;
	physical->device = device;
	physical->size = size;
	physical->references = 1;
	physical->token = -1;
	return physical;
}

static void free_if_unused(struct physical *physical)
{
	if (physical->references || physical->mappings)
		return;
	if (physical->token >= 0) {
		close(physical->token);
		device_ask(NULL, &(struct message){.verb = ASK_SETTLE}, NULL);
	} else {
		if (physical->device)
			account_give(physical->device, physical->size);
		if (physical->backing)
			backing_discard(physical->backing, physical->size);
	}
	object_free(physical);
}

static uint64_t backing_of(struct physical *physical)
{
	if (!physical->backing)
		physical->backing = backing_new(physical->size);
	return physical->backing;
}

#define ENTER_PHYSICAL(valid)                                                                      \
	ENTER();                                                                                   \
	REQUIRE(object_is(handle, KIND_PHYSICAL) && handle->references && (valid), INVALID_VALUE)

API cuMemGetAllocationGranularity(size_t *out, const CUmemAllocationProp *prop, int option UNUSED)
{
	ENTER();
	REQUIRE(out && prop, INVALID_VALUE);
	*out = BLOCK;
	return CUDA_SUCCESS;
}

API cuMemCreate(CUmemGenericAllocationHandle *out, size_t size, const CUmemAllocationProp *prop,
                uint64_t flags)
{
	struct device *device;

	ENTER();
	REQUIRE(out && prop && prop->type == ALLOCATION_PINNED && !flags, INVALID_VALUE);
	REQUIRE(size && size % BLOCK == 0, INVALID_VALUE);
	REQUIRE(!(prop->handle_types & ~HANDLE_POSIX_FD), NOT_PERMITTED); /* no card has a fabric */
	REQUIRE(size <= LARGEST, OUT_OF_MEMORY);
	TRY(location_device(&prop->location, &device));
	if (device)
		TRY(account_take(device, size));
	*out = physical_new(prop, device, size);
	return CUDA_SUCCESS;
}

API cuMemRelease(CUmemGenericAllocationHandle handle)
{
	ENTER_PHYSICAL(true);
	handle->references--;
	free_if_unused(handle);
	return CUDA_SUCCESS;
}

API cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *out,
                                           CUmemGenericAllocationHandle handle)
{
	ENTER_PHYSICAL(out);
	*out = handle->prop;
	return CUDA_SUCCESS;
}

API cuMemExportToShareableHandle(int *out, CUmemGenericAllocationHandle handle, int type,
                                 uint64_t flags)
{
	ENTER_PHYSICAL(out && !flags && type == HANDLE_POSIX_FD &&
	               handle->prop.handle_types & type);
	memory_is_shared = true;
	if (handle->token < 0) {
		struct device *payer = handle->device ? handle->device : &devices[0];
		struct message export = {.verb = ASK_EXPORT,
		                         .words = {handle->device ? handle->size >> UNIT_SHIFT : 0,
		                                   backing_of(handle), handle->size,
		                                   handle->prop.location.type}};

		TRY(account_open(payer));
		REQUIRE(device_ask(payer, &export, &handle->token) == GRANTED, OPERATING_SYSTEM);
	}
	*out = fcntl(handle->token, F_DUPFD_CLOEXEC, 0);
	return *out < 0 ? CUDA_ERROR_OPERATING_SYSTEM : CUDA_SUCCESS;
}

API cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *out, intptr_t fd, int type)
{
	struct device *device = NULL;

	ENTER();
	REQUIRE(out && type == HANDLE_POSIX_FD, INVALID_VALUE);

	struct message found = {.verb = ASK_IMPORT, .words = {link_inode((int)fd, "")}};

	REQUIRE(device_ask(NULL, &found, NULL) == GRANTED, INVALID_VALUE);
	memory_is_shared = true;

	CUmemAllocationProp prop = {ALLOCATION_PINNED, type, .location.type = (int)found.words[3]};

	if (prop.location.type == LOCATION_DEVICE) {
		while (prop.location.id < device_count &&
		       devices[prop.location.id].card != &node->cards[found.words[0]])
			prop.location.id++;
		TRY(device_get(prop.location.id, &device));
	}

	int token = fcntl((int)fd, F_DUPFD_CLOEXEC, 0);

	REQUIRE(token >= 0, OPERATING_SYSTEM);
	*out = physical_new(&prop, device, found.words[2]);
	(*out)->backing = found.words[1];
	(*out)->token = token;
	return CUDA_SUCCESS;
}

API cuMemAddressReserve(CUdeviceptr *out, size_t size, size_t alignment, CUdeviceptr hint UNUSED,
                        uint64_t flags)
{
	struct allocation *range;

	ENTER();
	REQUIRE(out && size && size % BLOCK == 0 && !flags, INVALID_VALUE);
	REQUIRE(!(alignment & (alignment - 1)) && alignment <= 1024 * MIB, INVALID_VALUE);
	TRY(heap_alloc(&reservations, greater(size, alignment), &range));
	range->size = size;
	*out = range->address;
	return CUDA_SUCCESS;
}

API cuMemAddressFree(CUdeviceptr address, size_t size)
{
	ENTER();

	struct allocation *range = allocation_at(address);

	REQUIRE(range && range->span->heap == &reservations && range->size == size &&
	            LIST_EMPTY(&range->span->mappings),
	        INVALID_VALUE);
	heap_free(range);
	return CUDA_SUCCESS;
}

/* Any mapping that overlaps the range. */
static struct mapping *mapping_in(const struct span *span, CUdeviceptr address, uint64_t size)
{
	struct mapping *mapping = span ? LIST_FIRST(&span->mappings) : NULL;

	while (mapping && (mapping->address >= address + size ||
	                   mapping->address + mapping->physical->size <= address))
		mapping = LIST_NEXT(mapping, link);
	return mapping;
}

struct device *mapping_device(const struct span *span, CUdeviceptr address)
{
	const struct mapping *mapping = mapping_in(span, address, 1);

	return mapping ? mapping->physical->device : NULL;
}

/* Where the unbroken run of mappings from the address ends, or first passes the size. */
static CUdeviceptr mapped_end(const struct span *span, CUdeviceptr address, uint64_t size)
{
	CUdeviceptr end = address;

	for (struct mapping *next; end - address < size && (next = mapping_in(span, end, 1));)
		end = next->address + next->physical->size;
	return end;
}

bool mappings_cover(const struct span *span, CUdeviceptr address, uint64_t size)
{
	return mapped_end(span, address, size) - address >= size;
}

API cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
             uint64_t flags)
{
	ENTER_PHYSICAL(!flags && address % BLOCK == 0);
	REQUIRE(!offset && size == handle->size, NOT_SUPPORTED);

	struct allocation *range = allocation_around(address);

	REQUIRE(range && range->span->heap == &reservations &&
	            address + size <= range->address + range->size &&
	            !mapping_in(range->span, address, size),
	        INVALID_VALUE);
	TRY(backing_map(address, size, backing_of(handle)));

	struct mapping *mapping = host_alloc(sizeof(*mapping));

	mapping->address = address;
	mapping->physical = handle;
	handle->mappings++;
	LIST_INSERT_HEAD(&range->span->mappings, mapping, link);
	return CUDA_SUCCESS;
}

/* The range may hold several mappings, but no part of one. */
API cuMemUnmap(CUdeviceptr address, size_t size)
{
	ENTER();

	const struct span *span = span_find(address);
	struct mapping *mapping = mapping_in(span, address, 1);

	REQUIRE(mapping && mapping->address == address && size &&
	            mapped_end(span, address, size) - address == size,
	        INVALID_VALUE);
	backing_unmap(address, size);
	for (struct mapping *next = LIST_FIRST(&span->mappings); (mapping = next);) {
		next = LIST_NEXT(mapping, link);
		if (mapping->address - address >= size)
			continue;
		LIST_REMOVE(mapping, link);
		mapping->physical->mappings--;
		free_if_unused(mapping->physical);
		free(mapping);
	}
	return CUDA_SUCCESS;
}

API cuMemSetAccess(CUdeviceptr address, size_t size, const void *access, size_t count)
{
	ENTER();
	REQUIRE(access && count && size && mappings_cover(span_find(address), address, size),
	        INVALID_VALUE);
	return CUDA_SUCCESS;
}

API cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *out, CUdeviceptr address)
{
	ENTER();

	const struct mapping *mapping = mapping_in(span_find(address), address, 1);

	REQUIRE(out && mapping, INVALID_VALUE);
	mapping->physical->references++;
	*out = mapping->physical;
	return CUDA_SUCCESS;
}
