#include "cuda/memory/handles.h"

#include "common/share.h"
#include "common/usage.h"
#include "cuda/driver/lock.h"
#include "cuda/driver/table.h"

#include <stdlib.h>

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

void handle_add(CUmemGenericAllocationHandle handle, const struct charge *charge)
{
	struct physical *memory = malloc(sizeof(*memory));

	if (!memory)
		return;
	*memory = (struct physical){.handle = handle, .charge = *charge};
	lock(&vmm.lock);
	table_keep(&vmm.handles, handle, memory);
	vmm.never_mapped[charge->gpu] += charge->bytes;
	unlock(&vmm.lock);
	handle_retain(handle);
}

void handle_retain(CUmemGenericAllocationHandle handle)
{
	add_hold(handle, 0, 0);
}

void handle_map(CUmemGenericAllocationHandle handle, CUdeviceptr address, size_t bytes)
{
	add_hold(handle, address, bytes);
}

void handles_note_total(unsigned gpu, uint64_t total)
{
	lock(&vmm.lock);
	vmm.first_total[gpu] = vmm.first_total[gpu] ?: total;
	unlock(&vmm.lock);
}

uint64_t handles_outgrow_total(unsigned gpu, uint64_t bytes)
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

struct hold *handle_take_reference(CUmemGenericAllocationHandle handle)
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
struct hold *handle_take_mappings(CUdeviceptr address, size_t bytes)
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

CUresult handle_settle(struct hold *holds, CUresult result)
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
