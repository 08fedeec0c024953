/*
 * Memory that a context's limits take. A kernel that needs more stack than the
 * limit makes the driver raise it at the launch, for every thread that the card
 * can hold: 264 MiB for each KiB on an H100.
 */
#ifndef GPU_SHARED_STACK_H
#define GPU_SHARED_STACK_H

#include "cuda/memory/budget.h"

/* Kernels that are known to fit the stack of every context. Each has two places. */
#define SMALL_KERNEL_BITS 14
extern CUfunction small_kernels[1 << SMALL_KERNEL_BITS];

static inline size_t small_kernel_place(CUfunction kernel)
{
	return (uintptr_t)kernel * UINT64_C(0x9e3779b97f4a7c15) >> (64 - SMALL_KERNEL_BITS);
}

/* All that an ordinary launch has to ask. */
static inline bool stack_is_small(CUfunction kernel)
{
	size_t place = small_kernel_place(kernel);

	return (__atomic_load_n(&small_kernels[place], __ATOMIC_RELAXED) == kernel) |
	       (__atomic_load_n(&small_kernels[place ^ 1], __ATOMIC_RELAXED) == kernel);
}

/* The stack that each thread of a CUfunction or CUkernel needs, or 0 if every context has it. */
uint64_t stack_need(CUfunction kernel, CUstream stream);

/* A call that may raise the stack limit of a stream's context. */
struct stack_growth {
	struct charge charge; /* 0 bytes if the stack is large enough */
	CUcontext context;
	uint64_t limit, need;
};

/* Reserves the growth, or reports a refusal. If it succeeds, stack_end must follow. */
CUresult stack_begin(struct stack_growth *growth, uint64_t need, CUstream stream);

/* `launched` is false for a call that may leave the growth to a later one. Returns `result`. */
CUresult stack_end(struct stack_growth *growth, bool launched, CUresult result);

/* The context has ended, or has been reset. */
void stack_forget_context(unsigned gpu, unsigned context);

#endif
