#include "cuda/memory/stack.h"

#include "common/lock.h"
#include "common/table.h"
#include "cuda/driver/devices.h"
#include "cuda/memory/contexts.h"
#include "page.h"

#define DEFAULT_STACK 1024

/* The driver does not tell what these two limits cost, so the figures are estimates. */
#define SYNC_LEVEL_BYTES (150 * MIB)
#define PENDING_LAUNCH_BYTES (8 * KIB)

CUfunction small_kernels[1 << SMALL_KERNEL_BITS];

/* No context's stack limit is below this. */
static uint64_t smallest_stack = DEFAULT_STACK;

/* The driver does not promise that cuCtxGetLimit shows what launches have added. */
static struct {
	struct lock lock;
	struct table by_context; /* to the most stack that a launch has needed; guarded by lock */
} grown;

ZERO_AFTER_FORK(grown)

static uint64_t key_of(unsigned gpu, unsigned context)
{
	return (uint64_t)context * PAGE_MAX_GPUS + gpu;
}

static void forget_kernels(void)
{
	for (size_t place = 0; place < COUNT_OF(small_kernels); place++)
		if (LOAD(small_kernels[place]))
			STORE(small_kernels[place], NULL);
}

void stack_forget_context(unsigned gpu, unsigned context)
{
	lock(&grown.lock);
	table_take(&grown.by_context, key_of(gpu, context));
	unlock(&grown.lock);
	forget_kernels();
}

/* The driver may give the handles of unloaded kernels to new ones. */
CUresult cuModuleUnload(CUmodule module)
{
	forget_kernels();
	return driver.cuModuleUnload(module);
}

CUresult cuLibraryUnload(CUlibrary library)
{
	forget_kernels();
	return driver.cuLibraryUnload(library);
}

uint64_t stack_need(CUfunction kernel, CUstream stream)
{
	const CUfunction_attribute local = CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES;
	size_t place = small_kernel_place(kernel);
	CUdevice device;
	int bytes;

	/* The driver will tell the program what is wrong with a handle of neither kind. */
	if (stack_is_small(kernel) ||
	    (driver.cuFuncGetAttribute(&bytes, local, kernel) != CUDA_SUCCESS &&
	     (device_of_stream(stream, &device) != CUDA_SUCCESS ||
	      driver.cuKernelGetAttribute(&bytes, local, (CUkernel)kernel, device) !=
	          CUDA_SUCCESS)))
		return 0;
	if ((uint64_t)bytes > LOAD(smallest_stack))
		return (uint64_t)bytes;
	STORE(small_kernels[LOAD(small_kernels[place]) ? place ^ 1 : place], kernel);
	return 0;
}

/* What it takes to raise a limit by `steps`. */
static uint64_t cost_of(CUlimit limit, uint64_t steps, unsigned gpu)
{
	int sms = 0;
	int threads = 0;

	switch (limit) {
	case CU_LIMIT_STACK_SIZE:
		driver.cuDeviceGetAttribute(&sms, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
		                            device_of(gpu));
		driver.cuDeviceGetAttribute(
		    &threads, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, device_of(gpu));
		return round_up(times(steps, (uint64_t)sms * (uint64_t)threads), BLOCK);
	case CU_LIMIT_PRINTF_FIFO_SIZE:
	case CU_LIMIT_MALLOC_HEAP_SIZE:
		return round_up(steps, BLOCK);
	case CU_LIMIT_DEV_RUNTIME_SYNC_DEPTH:
		return times(steps, SYNC_LEVEL_BYTES);
	case CU_LIMIT_DEV_RUNTIME_PENDING_LAUNCH_COUNT:
		return round_up(times(steps, PENDING_LAUNCH_BYTES), BLOCK);
	default:
		return 0;
	}
}

/* A limit of the current context, which `owner` names. */
static CUresult read_limit(CUlimit limit, const struct charge *owner, uint64_t *value)
{
	size_t told = 0;
	CUresult result = driver.cuCtxGetLimit(&told, limit);

	lock(&grown.lock);
	uint64_t needed = table_get(&grown.by_context, key_of(owner->gpu, owner->context)).word;
	unlock(&grown.lock);

	*value = limit == CU_LIMIT_STACK_SIZE && needed > told ? needed : told;
	return result;
}

/* This is the driver's own memory, so it may use the room that is kept back for the driver. */
static CUresult reserve(struct charge *charge, uint64_t bytes, const char *what)
{
	charge->for_driver = true;
	return budget_reserve(charge, bytes, what);
}

/* No hook will see this memory go, so from now on it counts as unseen, and is measured. */
static void settle(struct charge *charge, uint64_t taken)
{
	if (taken)
		account_add_unseen(charge->gpu, taken);
	budget_settle(charge, 0);
}

static bool read_stack(CUcontext context, struct charge *owner, uint64_t *limit)
{
	if (driver.cuCtxPushCurrent_v2(context) != CUDA_SUCCESS)
		return false;

	bool known = context_current(owner) == CUDA_SUCCESS &&
	             read_limit(CU_LIMIT_STACK_SIZE, owner, limit) == CUDA_SUCCESS;

	driver.cuCtxPopCurrent_v2(&context);
	return known;
}

CUresult stack_begin(struct stack_growth *growth, uint64_t need, CUstream stream)
{
	*growth = (struct stack_growth){.need = need};

	/* Without a context that works, the call is going to fail anyway. */
	if (!need || context_of_stream(stream, &growth->context, NULL) != CUDA_SUCCESS ||
	    !read_stack(growth->context, &growth->charge, &growth->limit) || need <= growth->limit)
		return CUDA_SUCCESS;
	return reserve(&growth->charge,
	               cost_of(CU_LIMIT_STACK_SIZE, need - growth->limit, growth->charge.gpu),
	               "a kernel's stack");
}

CUresult stack_end(struct stack_growth *growth, bool launched, CUresult result)
{
	struct charge *charge = &growth->charge;
	uint64_t key = key_of(charge->gpu, charge->context);
	uint64_t limit = growth->limit;

	if (!charge->bytes)
		return result;
	if (launched && result == CUDA_SUCCESS)
		limit = growth->need;
	else
		read_stack(growth->context, &(struct charge){0}, &limit);

	/* Of two threads that grew the same stack at once, the second pays only for the rest. */
	lock(&grown.lock);
	uint64_t paid = table_get(&grown.by_context, key).word;

	if (limit > paid)
		table_put(&grown.by_context, key, (union value){limit});
	unlock(&grown.lock);

	uint64_t steps = minus(limit, paid > growth->limit ? paid : growth->limit);

	settle(charge, cost_of(CU_LIMIT_STACK_SIZE, steps, charge->gpu));
	return result;
}

static void lower_smallest_stack(uint64_t bytes)
{
	uint64_t old = LOAD(smallest_stack);

	while (bytes < old && !SWAP_IF(smallest_stack, &old, bytes))
		;
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value)
{
	struct charge charge;
	uint64_t old;
	CUresult result = context_current(&charge);

	if (result == CUDA_SUCCESS)
		result = read_limit(limit, &charge, &old);
	if (result == CUDA_SUCCESS)
		result = reserve(&charge, cost_of(limit, minus(value, old), charge.gpu),
		                 "a context's limit");
	if (result != CUDA_SUCCESS)
		return result;
	result = driver.cuCtxSetLimit(limit, value);
	if (result != CUDA_SUCCESS) {
		budget_settle(&charge, 0);
		return result;
	}
	if (limit == CU_LIMIT_STACK_SIZE) {
		lower_smallest_stack(value);
		stack_forget_context(charge.gpu, charge.context);
	}
	/* What a lower limit frees is left to the next measurement: the driver may keep it. */
	settle(&charge, charge.bytes);
	return result;
}
