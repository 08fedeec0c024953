/* Plain, pitched and managed memory, charged as the driver rounds it. */
#include "cuda/memory/allocations.h"
#include "cuda/memory/contexts.h"
#include "cuda/memory/refusal.h"

/* A buffer up to this size shares a block with others. A larger one has whole blocks. */
#define SMALL (BLOCK / 2)

/* What rows are expected to be padded to. The driver's answer corrects it. */
#define PITCH_UNIT 512

static CUresult reserve(struct charge *charge, uint64_t bytes, bool managed)
{
	CUresult result = context_current(charge);

	if (result != CUDA_SUCCESS)
		return result;
	charge->managed = managed;
	if (bytes > SMALL)
		return budget_reserve(charge, round_up(bytes, BLOCK), an_allocation);

	/* Only its address will tell whether it needs a new block, so it goes ahead either way. */
	result = budget_begin(charge);
	if (result == CUDA_SUCCESS)
		budget_try(charge, BLOCK);
	return result;
}

/* Keeps what the driver gave, unless it costs more than was reserved and that does not fit. */
static CUresult keep(struct charge *charge, CUdeviceptr address, uint64_t bytes)
{
	uint64_t cost = round_up(bytes, BLOCK);

	if (bytes <= SMALL)
		cost = allocations_add_small(address, charge) ? BLOCK : 0;
	if (cost > charge->bytes && !budget_wait_for(charge, cost)) {
		if (bytes <= SMALL)
			allocations_undo_small(address);
		driver.cuMemFree_v2(address);
		budget_settle(charge, 0);
		return refuse(charge->gpu, cost, an_allocation);
	}
	budget_settle(charge, cost);
	if (bytes > SMALL)
		allocations_add(BUFFERS, address, charge);
	return CUDA_SUCCESS;
}

static uint64_t padded(uint64_t width, uint64_t height)
{
	return times(round_up(width, PITCH_UNIT), height);
}

/* `asked` is the size before the call, and `given` the size once it has succeeded. */
/* NOLINTBEGIN(bugprone-macro-parentheses): arguments brings its own. */
#define ALLOCATE(name, managed, asked, given, arguments, ...)                                      \
	CUresult name(__VA_ARGS__)                                                                 \
	{                                                                                          \
		struct charge charge;                                                              \
		CUresult result = reserve(&charge, asked, managed);                                \
		if (result != CUDA_SUCCESS)                                                        \
			return result;                                                             \
		result = driver.name arguments;                                                    \
		if (result == CUDA_SUCCESS)                                                        \
			return keep(&charge, *out, given);                                         \
		budget_settle(&charge, 0);                                                         \
		return result;                                                                     \
	}
/* NOLINTEND(bugprone-macro-parentheses) */

ALLOCATE(cuMemAlloc_v2, false, bytes, bytes, (out, bytes), CUdeviceptr *out, size_t bytes)
ALLOCATE(cuMemAllocManaged, true, bytes, bytes, (out, bytes, flags), CUdeviceptr *out, size_t bytes,
         unsigned flags)
ALLOCATE(cuMemAllocPitch_v2, false, padded(width, height), times(*pitch, height),
         (out, pitch, width, height, element), CUdeviceptr *out, size_t *pitch, size_t width,
         size_t height, unsigned element)

/* The forms with 32-bit sizes and addresses, from before CUDA 3.2. */
ALLOCATE(cuMemAlloc, false, bytes, bytes, (out, bytes), CUdeviceptr_v1 *out, unsigned bytes)
ALLOCATE(cuMemAllocPitch, false, padded(width, height), times(*pitch, height),
         (out, pitch, width, height, element), CUdeviceptr_v1 *out, unsigned *pitch, unsigned width,
         unsigned height, unsigned element)
