#include "scenario.h"

enum { THREADS = 8, LIVE = 64 };

SCENARIO(large_allocations_round_up_and_small_ones_share_a_block)
{
	CUdeviceptr large = alloc(MIB + 1), small[4], pitched;
	size_t pitch;

	EQUAL(used(), 2 * MIB);
	for (int i = 0; i < 4; i++)
		small[i] = alloc(512 * KIB - 1);
	EQUAL(used(), 4 * MIB);
	OK(cuMemFree(small[1]));
	FAILS(cuMemFree(small[1]), INVALID_VALUE);
	FAILS(cuMemFree(small[2] + 512), INVALID_VALUE);
	EQUAL(alloc(512 * KIB), small[1]);
	for (int i = 0; i < 4; i++) {
		EQUAL(used(), 4 * MIB);
		OK(cuMemFree(small[i]));
	}
	OK(cuMemFree(large));
	EQUAL(used(), 0);
	OK(cuMemAllocPitch(&pitched, &pitch, 513, 4096, 4));
	EQUAL(pitch, 1024);
	EQUAL(used(), 4 * MIB);
}

SCENARIO(a_card_gives_all_that_is_free_and_no_more)
{
	CUdeviceptr address;
	size_t left, total;

	OK(cuMemGetInfo(&left, &total));
	FAILS(cuMemAlloc(&address, left + 1), OUT_OF_MEMORY);
	FAILS(cuMemAlloc(&address, SIZE_MAX), OUT_OF_MEMORY);
	alloc(left);
	FAILS(cuMemAlloc(&address, 1), OUT_OF_MEMORY);
	OK(cuMemAllocManaged(&address, GIB, CU_MEM_ATTACH_GLOBAL));
	((char *)address)[GIB - 1] = 1;
}

SCENARIO(copies_keep_data_and_stay_in_bounds)
{
	CUdeviceptr a = alloc(8 * MIB), b = alloc(100);
	uint32_t words[3] = {1, 2, 3};

	OK(cuMemsetD32(a, 7, 2 * MIB));
	OK(cuMemcpyHtoD(a + 8, words, 4));
	OK(cuMemcpyDtoD(b, a + 4, 12));
	OK(cuMemcpyDtoH(words, b, 12));
	EQUAL(words[0] * 100 + words[1] * 10 + words[2], 717);
	OK(cuMemsetD8(a + 4, 0, 8 * MIB - 8));
	OK(cuMemcpyDtoH(words, a + 8 * MIB - 12, 12));
	EQUAL(words[0] * 100 + words[1] * 10 + words[2], 7);
	FAILS(cuMemcpyHtoD(b + 92, words, 12), INVALID_VALUE);
}

SCENARIO(a_context_takes_its_own_memory_with_it_and_leaves_the_rest)
{
	CUmemAllocationProp prop = {CU_MEM_ALLOCATION_TYPE_PINNED,
	                            .location = {CU_MEM_LOCATION_TYPE_DEVICE}};
	CUDA_ARRAY_DESCRIPTOR shape = {1024, 1024, CU_AD_FORMAT_FLOAT, 4};
	CUmemGenericAllocationHandle handle;
	CUdeviceptr pooled;
	CUcontext context;
	CUarray array;

	OK(cuCtxCreate(&context, NULL, 0, 0));
	EQUAL(used(), 104 * MIB);
	alloc(GIB);
	OK(cuArrayCreate(&array, &shape));
	EQUAL(used(), GIB + 120 * MIB);
	OK(cuMemCreate(&handle, 2 * MIB, &prop, 0));
	OK(cuMemAllocAsync(&pooled, 1, NULL));
	OK(cuCtxDestroy(context));
	EQUAL(used(), 34 * MIB);
	FAILS(cuArrayDestroy(array), INVALID_HANDLE);

	alloc(GIB);
	OK(cuDevicePrimaryCtxReset(0));
	FAILS(cuMemAlloc(&pooled, 1), CONTEXT_IS_DESTROYED);
	OK(cuDevicePrimaryCtxRetain(&context, 0));
	EQUAL(context, primary);
	EQUAL(used(), 34 * MIB);
}

SCENARIO(a_launch_grows_the_stack_for_every_thread_of_the_card)
{
	CUmodule module;
	CUfunction function;
	size_t limit;
	int local;

	OK(cuModuleLoadData(&module, ".global .b8 ballast[8388608]; .local .b8 depot[3072];"));
	OK(cuModuleGetFunction(&function, module, "any"));
	OK(cuFuncGetAttribute(&local, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function));
	EQUAL(local, 3072);
	EQUAL(used(), 0);
	OK(launch(function, NULL, 0));
	EQUAL(used(), 8 * MIB + 2 * KIB * 40 * 1024);
	OK(cuCtxGetLimit(&limit, CU_LIMIT_STACK_SIZE));
	EQUAL(limit, 3072);
}

SCENARIO(code_and_limits_take_memory_that_no_allocation_shows)
{
	CUfunction function = kernel("any");

	EQUAL(used(), 0);
	OK(launch(function, NULL, 0));
	OK(launch(function, NULL, 0));
	EQUAL(used(), 2 * MIB);
	OK(cuCtxSetLimit(CU_LIMIT_MALLOC_HEAP_SIZE, 108 * MIB));
	EQUAL(used(), 102 * MIB);
	FAILS(cuCtxSetLimit(CU_LIMIT_STACK_SIZE, 512 * KIB), OUT_OF_MEMORY);
	OK(cuCtxSetLimit(CU_LIMIT_MALLOC_HEAP_SIZE, 8 * MIB));
	EQUAL(used(), 2 * MIB);
}

SCENARIO(arrays_cost_every_level_unless_their_mapping_is_deferred)
{
	CUDA_ARRAY3D_DESCRIPTOR shape = {256, 256, 256, CU_AD_FORMAT_HALF, 2, 0};
	CUDA_ARRAY_MEMORY_REQUIREMENTS needs;
	CUmipmappedArray mipmap;
	CUarray array;

	OK(cuMipmappedArrayCreate(&mipmap, &shape, 2));
	EQUAL(used(), 72 * MIB);
	OK(cuMipmappedArrayDestroy(mipmap));
	shape.Flags = CUDA_ARRAY3D_DEFERRED_MAPPING;
	OK(cuArray3DCreate(&array, &shape));
	OK(cuArrayGetMemoryRequirements(&needs, array, 0));
	EQUAL(needs.size, 64 * MIB);
	EQUAL(used(), 0);
}

static void *churn(void *seed)
{
	CUdeviceptr live[LIVE] = {0};
	uint64_t random = (uintptr_t)seed;
	CUfunction function;

	OK(cuCtxSetCurrent(primary));
	function = kernel("any");
	for (int i = 0; i < 3000; i++) {
		random = random * 6364136223846793005 + 1442695040888963407;

		CUdeviceptr *slot = &live[(random >> 20) % LIVE];
		size_t size = 1 + (random >> 32) % (3 * MIB);

		OK(cuMemFreeAsync(*slot, CU_STREAM_PER_THREAD));
		OK(random >> 63 ? cuMemAlloc(slot, size)
		                : cuMemAllocAsync(slot, size, CU_STREAM_PER_THREAD));
		OK(launch(function, CU_STREAM_PER_THREAD, 100));
	}
	for (int i = 0; i < LIVE; i++)
		OK(cuMemFree(live[i]));
	return NULL;
}

SCENARIO(threads_that_churn_leave_nothing)
{
	pthread_t threads[THREADS];

	for (uintptr_t i = 0; i < THREADS; i++)
		EQUAL(pthread_create(&threads[i], NULL, churn, (void *)i), 0);
	for (int i = 0; i < THREADS; i++)
		EQUAL(pthread_join(threads[i], NULL), 0);
	OK(cuCtxSynchronize());
	EQUAL(used(), 2 * MIB * THREADS); /* their modules */
}

SCENARIO(cuda_is_dead_in_a_forked_child)
{
	CUdeviceptr address;
	pid_t child = fork();

	if (!child) {
		FAILS(cuMemAlloc(&address, 1), NOT_INITIALIZED);
		FAILS(cuInit(0), NOT_INITIALIZED);
		_exit(0);
	}
	join(child);
	alloc(GIB);
}

SCENARIO(peer_holds_a_block_until_its_input_ends)
{
	alloc(1);
	EQUAL(getchar(), EOF);
}
