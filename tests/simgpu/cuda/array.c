/* Arrays. They are laid out in tiles, so they take more than their elements do. */
#include "work.h"

enum { TILE_BYTES = 64, TILE_ROWS = 8, MAX_EXTENT = 1 << 17 };
enum { ARRAY_LAYERED = 1, ARRAY_CUBEMAP = 4, ARRAY_SPARSE = 0x40, ARRAY_DEFERRED = 0x80 };

struct array {
	struct object object;
	CUDA_ARRAY3D_DESCRIPTOR shape;
	unsigned levels; /* 0 unless it is mipmapped */
	uint64_t size;
	struct allocation *memory; /* NULL if it is sparse or its mapping is deferred */
};

/* The bytes in one channel, or 0 for a packed or compressed format, which is not simulated. */
static unsigned channel_size(unsigned format)
{
	static const unsigned char sizes[] = {[0x01] = 1, [0x02] = 2, [0x03] = 4, [0x08] = 1,
	                                      [0x09] = 2, [0x0a] = 4, [0x10] = 2, [0x20] = 4};

	return format < COUNT(sizes) ? sizes[format] : 0;
}

static uint64_t size_of(const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels)
{
	uint64_t element = (uint64_t)channel_size(shape->format) * shape->channels, size = 0;
	bool layers = shape->flags & (ARRAY_LAYERED | ARRAY_CUBEMAP);

	for (unsigned level = 0; level < greater(levels, 1); level++) {
		uint64_t row = round_up(greater(shape->width >> level, 1) * element, TILE_BYTES);
		uint64_t rows =
		    shape->height ? round_up(greater(shape->height >> level, 1), TILE_ROWS) : 1;

		size +=
		    round_up(row * rows * greater(shape->depth >> (layers ? 0 : level), 1), GRAIN);
	}
	return size;
}

static CUresult create(CUarray *out, const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels)
{
	struct allocation *memory = NULL;

	ENTER_CONTEXT();
	REQUIRE(out && shape && shape->width && channel_size(shape->format), INVALID_VALUE);
	REQUIRE(shape->channels == 1 || shape->channels == 2 || shape->channels == 4,
	        INVALID_VALUE);

	uint64_t extent = greater(shape->width, greater(shape->height, shape->depth));
	unsigned most_levels = 64 - __builtin_clzll(extent);

	REQUIRE(extent <= MAX_EXTENT, INVALID_VALUE);
	TRY(capture_forbid_unsafe_call());
	levels = levels < most_levels ? levels : most_levels;
	if (!(shape->flags & (ARRAY_SPARSE | ARRAY_DEFERRED)))
		TRY(heap_alloc(&context->heaps[HEAP_DEVICE], size_of(shape, levels), &memory));

	struct array *array = *out = object_new(KIND_ARRAY, sizeof(*array), context);

	array->shape = *shape;
	array->levels = levels;
	array->size = size_of(shape, levels);
	array->memory = memory;
	return CUDA_SUCCESS;
}

API cuArrayCreate_v2(CUarray *out, const CUDA_ARRAY_DESCRIPTOR *flat)
{
	REQUIRE(flat, INVALID_VALUE);
	return create(out,
	              &(CUDA_ARRAY3D_DESCRIPTOR){flat->width, flat->height, 0, flat->format,
	                                         flat->channels, 0},
	              0);
}

SAME_AS(create, cuArray3DCreate_v2, (out, shape, 0), CUarray *out,
        const CUDA_ARRAY3D_DESCRIPTOR *shape)
SAME_AS(create, cuMipmappedArrayCreate, (out, shape, greater(levels, 1)), CUarray *out,
        const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels)

#define ENTER_ARRAY(mipmapped)                                                                     \
	ENTER();                                                                                   \
	REQUIRE(object_is(array, KIND_ARRAY) && (array->levels > 0) == (mipmapped), INVALID_HANDLE)

static CUresult destroy(CUarray array, bool mipmapped)
{
	ENTER_ARRAY(mipmapped);
	if (array->memory)
		heap_free(array->memory);
	object_free(array);
	return CUDA_SUCCESS;
}

SAME_AS(destroy, cuArrayDestroy, (array, false), CUarray array)
SAME_AS(destroy, cuMipmappedArrayDestroy, (array, true), CUarray array)

API cuArray3DGetDescriptor_v2(CUDA_ARRAY3D_DESCRIPTOR *out, CUarray array)
{
	ENTER_ARRAY(false);
	REQUIRE(out, INVALID_VALUE);
	*out = array->shape;
	return CUDA_SUCCESS;
}

/* The driver tells the size and alignment only of an array whose mapping is deferred. */
static CUresult requirements(size_t *out, CUarray array, bool mipmapped)
{
	ENTER_ARRAY(mipmapped);
	REQUIRE(out && array->shape.flags & ARRAY_DEFERRED, INVALID_VALUE);
	out[0] = array->size;
	out[1] = GRAIN;
	return CUDA_SUCCESS;
}

SAME_AS(requirements, cuArrayGetMemoryRequirements, (out, array, false), size_t *out, CUarray array,
        CUdevice ordinal UNUSED)
SAME_AS(requirements, cuMipmappedArrayGetMemoryRequirements, (out, array, true), size_t *out,
        CUarray array, CUdevice ordinal UNUSED)
