/* The share that this process belongs to: its two pages. */
#ifndef GPU_SHARED_SHARE_H
#define GPU_SHARED_SHARE_H

#include "common/base.h"
#include "page.h"

#include <limits.h>

/* Constant once share_open has succeeded. */
struct share {
	const struct limits_page *limits;
	struct usage_page *usage;
	unsigned gpu_count;
	size_t slot_size;
	/* This process has no share, and pages of its own that limit nothing. */
	bool is_bare;
};

extern struct share share;

/*
 * Maps the pages on the first call. If it cannot, it says why, and no GPU may be used.
 * In the builds for the loader's cache it only tells whether join.c has found them.
 */
bool share_open(void);

/* Maps the pages at two paths. If the second names a descriptor, `inode` is that of its file. */
bool share_map(const char *limits_path, const char *usage_path, uint64_t inode);

/* Makes the pages of a process that has no share, with each of these GPUs. */
bool share_make_bare(const uint8_t (*uuids)[16], unsigned count);

/* Gives "" if the usage page can no longer be opened. */
const char *share_usage_path(void);

/* Gives 0 if there is no such file. */
uint64_t inode_of(const char *path);

/* Finds a GPU's place in the pages. Everywhere else, `gpu` means that place. */
bool share_find_gpu(const uint8_t uuid[16], unsigned *gpu);

/* Wakes the limiter, if it is watching the usage page. */
void share_notify(void);

/*
 * The limiter may be gone, and only its count of samples tells. This is false before the first
 * sample, and from a wait in vain until the next sample.
 */
bool limiter_may_be_sampling(unsigned gpu);

/* Waits for the next sample. Returns false, soon or at once, if none comes. */
bool limiter_await_sample(unsigned gpu);

/* The limiter may change a cap at any time. */
static inline uint64_t share_cap(unsigned gpu)
{
	return LOAD(share.limits->gpus[gpu].cap);
}

static inline bool share_is_auto(void)
{
	return share.limits->is_auto;
}

/* The most that the tenant can ever hold, by borrowing or booking more if it may. */
static inline uint64_t share_most(unsigned gpu)
{
	return most(LOAD(share.limits->gpus[gpu].loan.limit), share_cap(gpu));
}

/* What allocations may fill of a size. The rest is for code that the driver loads lazily. */
static inline uint64_t fillable(uint64_t size)
{
	return size - least(size / 16, 128 * MIB);
}

static inline uint64_t share_ceiling(unsigned gpu)
{
	return fillable(share_cap(gpu));
}

/* What allocations could fill now, if the share booked all that it can. */
static inline uint64_t share_bookable(unsigned gpu)
{
	return fillable(most(LOAD(share.limits->gpus[gpu].booking.bookable), share_cap(gpu)));
}

#endif
