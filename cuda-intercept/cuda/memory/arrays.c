/* Arrays. The driver does not tell their size, so it is estimated from their shape. */
#include "cuda/memory/allocations.h"
#include "cuda/memory/contexts.h"
#include "cuda/memory/refusal.h"

#include <string.h>

/* Arrays are stored in tiles of at least this size. */
#define TILE_BYTES 64
#define TILE_ROWS 8

static uint64_t element_bytes(CUarray_format format, unsigned channels)
{
	switch (format) {
	case CU_AD_FORMAT_UNSIGNED_INT8:
	case CU_AD_FORMAT_SIGNED_INT8:
	case CU_AD_FORMAT_UNORM_INT8X1 ... CU_AD_FORMAT_UNORM_INT8X4:
	case CU_AD_FORMAT_SNORM_INT8X1 ... CU_AD_FORMAT_SNORM_INT8X4:
		return channels;
	case CU_AD_FORMAT_UNSIGNED_INT32:
	case CU_AD_FORMAT_SIGNED_INT32:
	case CU_AD_FORMAT_FLOAT:
		return times(4, channels);
	case CU_AD_FORMAT_BC1_UNORM ... CU_AD_FORMAT_BC7_UNORM_SRGB:
		return 1;
	default:
		/* The 16-bit formats. No video or packed format takes more. */
		return times(2, channels);
	}
}

static uint64_t at_level(uint64_t extent, unsigned level)
{
	return extent >> level ? extent >> level : 1;
}

static uint64_t estimate(const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels)
{
	uint64_t bytes = 0;

	/* These two kinds are backed by memory from cuMemCreate. */
	if (!shape || shape->Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING))
		return 0;

	bool layered = shape->Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP);
	uint64_t extents = shape->Width | shape->Height | (layered ? 0 : shape->Depth);

	for (unsigned level = 0; !level || (level < least(levels, 64) && extents >> level);
	     level++) {
		uint64_t row = times(at_level(shape->Width, level),
		                     element_bytes(shape->Format, shape->NumChannels));
		uint64_t rows =
		    times(shape->Height ? round_up(at_level(shape->Height, level), TILE_ROWS) : 1,
		          at_level(shape->Depth, layered ? 0 : level));

		bytes = plus(bytes, times(round_up(row, TILE_BYTES), rows));
	}
	return round_up(bytes, bytes > BLOCK / 2 ? BLOCK : ALLOCATION_UNIT);
}

static CUresult reserve(struct charge *charge, const CUDA_ARRAY3D_DESCRIPTOR *shape,
                        unsigned levels)
{
	CUresult result = context_current(charge);

	if (result != CUDA_SUCCESS)
		return result;
	return budget_reserve(charge, estimate(shape, levels), an_allocation);
}

/* `out` points at a handle of either kind of array. */
static CUresult settle(struct charge *charge, CUresult result, const void *out)
{
	budget_settle(charge, result == CUDA_SUCCESS ? charge->bytes : 0);
	if (charge->bytes) {
		uintptr_t handle;

		memcpy(&handle, out, sizeof(handle));
		allocations_add(ARRAYS, handle, charge);
	}
	return result;
}

/* Widens any of the older descriptors. */
#define SHAPE(from, depth, flags)                                                                  \
	((from) ? &(CUDA_ARRAY3D_DESCRIPTOR){(from)->Width, (from)->Height, depth, (from)->Format, \
	                                     (from)->NumChannels, flags}                           \
	        : NULL)

/* NOLINTBEGIN(bugprone-macro-parentheses): arguments brings its own. */
#define CREATE(name, widened, levels, arguments, ...)                                              \
	CUresult name(__VA_ARGS__)                                                                 \
	{                                                                                          \
		struct charge charge;                                                              \
		CUresult result = reserve(&charge, widened, levels);                               \
		if (result != CUDA_SUCCESS)                                                        \
			return result;                                                             \
		return settle(&charge, driver.name arguments, out);                                \
	}
/* NOLINTEND(bugprone-macro-parentheses) */

CREATE(cuArrayCreate, SHAPE(shape, 0, 0), 1, (out, shape), CUarray *out,
       const CUDA_ARRAY_DESCRIPTOR_v1 *shape)
CREATE(cuArrayCreate_v2, SHAPE(shape, 0, 0), 1, (out, shape), CUarray *out,
       const CUDA_ARRAY_DESCRIPTOR *shape)
CREATE(cuArray3DCreate, SHAPE(shape, shape->Depth, shape->Flags), 1, (out, shape), CUarray *out,
       const CUDA_ARRAY3D_DESCRIPTOR_v1 *shape)
CREATE(cuArray3DCreate_v2, shape, 1, (out, shape), CUarray *out,
       const CUDA_ARRAY3D_DESCRIPTOR *shape)
CREATE(cuMipmappedArrayCreate, shape, levels, (out, shape, levels), CUmipmappedArray *out,
       const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels)

CUresult cuArrayDestroy(CUarray array)
{
	struct freeing freeing = allocations_take(ARRAYS, (uintptr_t)array);

	return allocations_settle(&freeing, driver.cuArrayDestroy(array));
}

CUresult cuMipmappedArrayDestroy(CUmipmappedArray array)
{
	struct freeing freeing = allocations_take(ARRAYS, (uintptr_t)array);

	return allocations_settle(&freeing, driver.cuMipmappedArrayDestroy(array));
}
