/*
 * Virtual memory management. It needs no context: the properties name the device.
 *
 * Only the process that creates memory is charged for it, until its last reference
 * and its last mapping have gone. Handles that we did not charge are ignored.
 */
#include "cuda/memory/handles.h"

#include "common/lock.h"
#include "common/share.h"
#include "common/table.h"
#include "common/usage.h"
#include "cuda/driver/devices.h"
#include "cuda/memory/budget.h"
#include "cuda/memory/refusal.h"

#include <stdlib.h>

/* A reference or a mapping. It is set aside while the driver is asked to drop it. */
struct hold {
	struct hold *next;
	struct physical *memory; /* NULL in a mapping of memory that is not ours */
	CUdeviceptr address;     /* 0 in a reference */
	size_t bytes;
};

struct physical {
	CUmemGenericAllocationHandle handle;
	struct charge charge;
	struct hold *references;
	unsigned holds; /* references and mappings, with those that are set aside */
	bool was_mapped;
};

static struct {
	struct lock lock;      /* guards the tables, and all that they lead to */
	struct table handles;  /* to their memory */
	struct table mappings; /* from their first addresses to holds */
	uint64_t never_mapped[PAGE_MAX_GPUS];
	uint64_t first_total[PAGE_MAX_GPUS];
} vmm;

ZERO_AFTER_FORK(vmm)

static void attach(struct hold *hold)
{
	if (hold->address || !hold->memory) {
		table_keep(&vmm.mappings, hold->address, hold);
	} else {
		hold->next = hold->memory->references;
		hold->memory->references = hold;
	}
}

static void count_as_mapped(struct physical *memory)
{
	if (!memory->was_mapped)
		vmm.never_mapped[memory->charge.gpu] -= memory->charge.bytes;
	memory->was_mapped = true;
}

/* Counts a mapping, or a reference if the address is 0. */
static void add_hold(CUmemGenericAllocationHandle handle, CUdeviceptr address, size_t bytes)
{
	struct hold *hold = malloc(sizeof(*hold));

	lock(&vmm.lock);
	struct physical *memory = table_get(&vmm.handles, handle).pointer;

	/* Counted even if the hold is lost, so that the memory stays charged. */
	if (memory)
		memory->holds++;
	if (memory && address)
		count_as_mapped(memory);
	if (hold && (memory || address)) {
		*hold = (struct hold){.memory = memory, .address = address, .bytes = bytes};
		attach(hold);
		hold = NULL;
	}
	unlock(&vmm.lock);
	free(hold);
}

static void handle_add(CUmemGenericAllocationHandle handle, const struct charge *charge)
{
	struct physical *memory = malloc(sizeof(*memory));

	if (!memory)
		return;
	*memory = (struct physical){.handle = handle, .charge = *charge};
	lock(&vmm.lock);
	table_keep(&vmm.handles, handle, memory);
	vmm.never_mapped[charge->gpu] += charge->bytes;
	unlock(&vmm.lock);
	add_hold(handle, 0, 0);
}

void handles_note_total(unsigned gpu, uint64_t total)
{
	lock(&vmm.lock);
	vmm.first_total[gpu] = vmm.first_total[gpu] ?: total;
	unlock(&vmm.lock);
}

/*
 * An allocator may create all the pieces of a buffer and then map them, in a range that it has
 * sized by the device's total. PyTorch's crashes if they outgrow that, which only a cap that was
 * raised afterwards would allow. So this gives the first total if `bytes` more would, and otherwise
 * 0.
 */
static uint64_t handles_outgrow_total(unsigned gpu, uint64_t bytes)
{
	lock(&vmm.lock);
	uint64_t pieces = vmm.never_mapped[gpu];
	uint64_t total = vmm.first_total[gpu];
	unlock(&vmm.lock);

	return pieces && plus(pieces, bytes) > total && total < share_most(gpu) ? total : 0;
}

static void set_aside(struct hold *hold, struct hold **list)
{
	hold->next = *list;
	*list = hold;
	if (hold->memory)
		account_enter(hold->memory->charge.gpu, BUSY_CALL);
}

static struct hold *handle_take_reference(CUmemGenericAllocationHandle handle)
{
	struct hold *taken = NULL;

	lock(&vmm.lock);
	struct physical *memory = table_get(&vmm.handles, handle).pointer;

	if (memory && memory->references) {
		struct hold *reference = memory->references;

		memory->references = reference->next;
		set_aside(reference, &taken);
	}
	unlock(&vmm.lock);
	return taken;
}

struct range {
	CUdeviceptr start;
	CUdeviceptr end;
	struct hold *taken;
};

static bool take_if_inside(uint64_t address, union value mapping, void *data)
{
	struct range *range = data;

	if (address < range->start || address >= range->end)
		return false;
	set_aside(mapping.pointer, &range->taken);
	return true;
}

/* One call may unmap many mappings. They nearly always follow each other with no gap. */
static struct hold *handle_take_mappings(CUdeviceptr address, size_t bytes)
{
	struct range range = {address, plus(address, bytes), NULL};

	lock(&vmm.lock);
	while (range.start < range.end) {
		struct hold *mapping = table_take(&vmm.mappings, range.start).pointer;

		if (!mapping) {
			table_sweep(&vmm.mappings, take_if_inside, &range);
			break;
		}
		set_aside(mapping, &range.taken);
		range.start += mapping->bytes;
	}
	unlock(&vmm.lock);
	return range.taken;
}

static void drop(struct hold *hold)
{
	struct physical *memory = hold->memory;

	free(hold);
	if (!memory || --memory->holds)
		return;

	/* The driver may already have given the handle's value to new memory. */
	if (table_get(&vmm.handles, memory->handle).pointer == memory)
		table_take(&vmm.handles, memory->handle);
	count_as_mapped(memory);
	account_remove(memory->charge.gpu, false, memory->charge.bytes);
	free(memory);
}

/* Drops or puts back what was set aside, if anything, by the driver's result. */
static CUresult handle_settle(struct hold *holds, CUresult result)
{
	lock(&vmm.lock);
	while (holds) {
		struct hold *hold = holds;
		bool ours = hold->memory != NULL;
		unsigned gpu = ours ? hold->memory->charge.gpu : 0;

		holds = hold->next;
		if (result == CUDA_SUCCESS)
			drop(hold);
		else
			attach(hold);
		if (ours)
			account_leave(gpu, BUSY_CALL);
	}
	unlock(&vmm.lock);
	return result;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *out, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags)
{
	struct charge charge = {0};

	if (!properties || location_is_host(properties->location))
		return driver.cuMemCreate(out, bytes, properties, flags);

	CUresult result = location_admit(properties->location, &charge.gpu);

	if (result != CUDA_SUCCESS)
		return result;

	uint64_t total = handles_outgrow_total(charge.gpu, bytes);

	result = total ? refuse_past_total(charge.gpu, total)
	               : budget_reserve(&charge, bytes, an_allocation);
	if (result != CUDA_SUCCESS)
		return result;
	result = driver.cuMemCreate(out, bytes, properties, flags);
	budget_settle(&charge, result == CUDA_SUCCESS ? bytes : 0);
	if (result == CUDA_SUCCESS)
		handle_add(*out, &charge);
	return result;
}

static CUresult referred(CUresult result, const CUmemGenericAllocationHandle *out)
{
	if (result == CUDA_SUCCESS)
		add_hold(*out, 0, 0);
	return result;
}

HOOK(cuMemRetainAllocationHandle, referred(real(out, address), out),
     CUmemGenericAllocationHandle *out, void *address)

/* A process that imports its own memory may be given the handle that it already has. */
HOOK(cuMemImportFromShareableHandle, referred(real(out, shareable, type), out),
     CUmemGenericAllocationHandle *out, void *shareable, CUmemAllocationHandleType type)

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags)
{
	CUresult result = driver.cuMemMap(address, bytes, offset, handle, flags);

	if (result == CUDA_SUCCESS)
		add_hold(handle, address, bytes);
	return result;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
	struct hold *reference = handle_take_reference(handle);

	return handle_settle(reference, driver.cuMemRelease(handle));
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes)
{
	struct hold *mappings = handle_take_mappings(address, bytes);

	return handle_settle(mappings, driver.cuMemUnmap(address, bytes));
}
