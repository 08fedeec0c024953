/*
 * The slots of the usage page, and who is alive in them.
 *
 * An owner holds a write lock on its slot, which the kernel drops when it dies or
 * calls exec. A dead slot is cleared under a read lock, which keeps new owners out
 * but not others who would clear it. No lock is waited for, so a process may be
 * killed or stopped at any instruction.
 */
#ifndef GPU_SHARED_SLOTS_H
#define GPU_SHARED_SLOTS_H

#include "common/share.h"

static inline struct usage_slot *slot_at(unsigned index)
{
	return (struct usage_slot *)((char *)(share.usage + 1) + index * share.slot_size);
}

static inline unsigned slots_used(void)
{
	return (unsigned)least(LOAD(share.usage->slots_used), PAGE_SLOTS);
}

/* Stamped figures, which page.h describes. */
#define FIGURE_MASK ((UINT64_C(1) << PAGE_STAMP_SHIFT) - 1)

static inline uint64_t stamp_of(uint64_t figure)
{
	return figure >> PAGE_STAMP_SHIFT;
}

static inline uint64_t bytes_of(uint64_t figure)
{
	return (figure & FIGURE_MASK) * PAGE_UNSEEN_UNIT;
}

static inline uint64_t stamped(uint64_t stamp, uint64_t bytes)
{
	return stamp << PAGE_STAMP_SHIFT | least(bytes / PAGE_UNSEEN_UNIT, FIGURE_MASK);
}

static inline uint64_t unseen_bytes(uint64_t estimate, uint64_t measured)
{
	return bytes_of(stamp_of(measured) == stamp_of(estimate) ? measured : estimate);
}

/* The inode of this process's pid namespace, or 0 if it is unknown. */
uint64_t pid_namespace(void);

/* Clears the slots of dead processes. Returns whether there were any. */
bool slots_clear_dead(void);

/*
 * Takes a slot for the life of this process, with empty accounts, or says why it
 * cannot. The process must not fork meanwhile.
 */
bool slots_take(unsigned *index);

#endif
