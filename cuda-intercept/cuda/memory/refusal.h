/*
 * Telling the user why the program got CUDA's out-of-memory error.
 *
 * A caching allocator takes a refusal as the sign to empty its cache and try again, and mostly
 * succeeds. In such a program the line is held until the refusal turns out to be final.
 */
#ifndef GPU_SHARED_REFUSAL_H
#define GPU_SHARED_REFUSAL_H

#include "common/base.h"
#include "cuda/driver/driver.h"

/* What is refused, when it is memory that the program itself asked for. */
extern const char an_allocation[];

/* These count and report a refusal, and return the error for it. */
__attribute__((cold)) CUresult refuse(unsigned gpu, uint64_t bytes, const char *what);
__attribute__((cold)) CUresult refuse_past_total(unsigned gpu, uint64_t total);

/* The program has got memory since. */
void refusal_forget_held(void);

/* The program asks what is free, as PyTorch does for the text of its error. */
void refusal_say_held(void);

#endif
