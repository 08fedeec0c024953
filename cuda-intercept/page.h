/*
 * The two files, called pages, that the library shares with the limiter: the daemon,
 * or a standalone `gpu-shared exec`.
 *
 * The limits page is written by the limiter and is read-only to the tenant.
 * The usage page is written by the tenant, and the limiter trusts none of it.
 *
 * Running containers map these pages across upgrades, and processes with an
 * old and a new library can share one. So no field ever moves or changes its
 * meaning. A new field takes spare room, where zero must mean "as before".
 * limiter/internal/pages mirrors this file, and a test compares the two.
 *
 * Every word is in the machine's byte order, and is read and written whole.
 */
#ifndef GPU_SHARED_PAGE_H
#define GPU_SHARED_PAGE_H

#include <stdint.h>

#define PAGE_LIMITS_MAGIC 0x53544d494c534755ULL
#define PAGE_USAGE_MAGIC 0x4547415355534755ULL
#define PAGE_VERSION 1
#define PAGE_MAX_GPUS 16
#define PAGE_SLOTS 2048

/*
 * A stamped figure is a process's unseen memory in one word: a 24-bit stamp
 * above 40 bits of KiB.
 *
 * A process raises the stamp in its account's estimate whenever it knows that
 * its unseen memory changes: when it takes the slot (the stamp is never reset)
 * and around making or ending a context. The stamp is odd while such a change
 * is under way. The limiter publishes a measurement under the even stamp that
 * it saw both before and after asking NVML. The process's unseen memory is the
 * measured figure if the two stamps are equal, and otherwise its own estimate.
 */
#define PAGE_STAMP_SHIFT 40
#define PAGE_UNSEEN_UNIT 1024

/* The limiter closes a tenant's gate to hold back its launches on one GPU. */
struct gate {
	uint32_t closed; /* a futex, which the limiter wakes when it stores 0 */
	uint32_t beat;   /* changes every 20 ms or sooner while closed; if not, the gate is open */
};

/*
 * Borrowing: limiter/internal/borrow has the rules. While `lease` is 0 the rest means nothing,
 * and the tenant may hold its cap. Otherwise it may hold `lease` without asking, which can be
 * more or less than its cap. For more, a process sets `claim` or `want` in its account, and waits.
 */
struct loan {
	uint64_t limit; /* the most that it may hold by borrowing, or 0 */
	uint64_t lease;
	int64_t until;   /* from this second since the epoch, a lease counts only up to the cap */
	uint32_t rounds; /* rises each time that the limiter has answered every `want` */
	uint32_t trims;  /* a futex, which rises when the tenant is to give back what it caches */
};

/*
 * memory=auto: limiter/internal/auto has the rules. The cap follows the tenant, and loan.limit is
 * the most that it may become. For more, a process sets `want` in its account, touches the usage
 * page, and waits.
 */
struct booking {
	uint64_t bookable;   /* about the largest cap that it could have now */
	uint64_t refused_at; /* the limits page's `bookings` when a `want` was last refused */
};

/* Sizes are in bytes. */
struct limits_gpu {
	uint8_t uuid[16];
	uint64_t cap;
	uint64_t strays;       /* held by the tenant's live processes that have no slot */
	uint64_t returning;    /* held by its dead processes; the driver will take it back */
	uint64_t context_cost; /* what to reserve for a new context */
	uint64_t samples;      /* rises after each measurement; stands still with no limiter */
	struct loan loan;
	struct booking booking;
	uint32_t queue_time; /* the most microseconds of work that a stream should queue, or 0 */
	uint32_t passes; /* how many launches each process may make at this closing of the gate */
	uint32_t notify; /* a process that starts work sets the usage page's times, to wake the
	                    limiter */
	uint32_t
	    short_queue; /* a neighbour has a higher priority, so little work is to be queued */
	struct gate gate;
};

/*
 * Parking: limiter/internal/park has the rules. Each process of a tenant that may be parked
 * has a thread which moves it towards the limiter's order, and reports in its slot.
 */
#define ORDER_RUN 0
#define ORDER_LOCK 1  /* finish all calls and work, and hold new calls back */
#define ORDER_LEAVE 2 /* move to host memory; the room on the cards is still the tenant's */
#define ORDER_STAY 3  /* the same, but the room may be another's */
#define ORDER_MASK 3

#define PROCESS_RUNNING 0
#define PROCESS_LOCKED 1
#define PROCESS_PARKED 2
#define PROCESS_RESTORING 3
#define PROCESS_BROKEN 4 /* the driver has lost its GPU state, and its calls fail */

/* What a process uses that the driver cannot move. */
#define OBSTACLE_MANAGED 1
#define OBSTACLE_SHARED 2
#define OBSTACLE_GRAPHICS 3
#define OBSTACLE_CHECKPOINTS 4  /* it makes its own */
#define OBSTACLE_REFUSED 5      /* unknown, but the driver has refused it before */
#define OBSTACLE_UNSEEN_CALLS 6 /* it has more of a newer driver's functions than we can follow */
#define OBSTACLE_NO_THREAD 7    /* its build of the library cannot be parked */

struct parking_report {
	uint32_t state;
	uint32_t obstacle;
	uint32_t refused;  /* the last order that it did not carry out */
	uint32_t error;    /* the CUresult for that: NOT_READY if it was busy */
	uint32_t activity; /* rises while it makes calls, and is never reset */
	uint32_t waiting;  /* how many of its calls are held back */
};

#define UNNUMBERED 255

struct limits_page {
	uint64_t magic;
	uint32_t version;
	uint32_t gpu_count;
	char share_id[16];  /* ends in a NUL */
	uint32_t throttled; /* a bit for each GPU on which launches are timed and obey the gate */
	uint32_t order;     /* a futex: a serial number << 2 | ORDER_... */
	uint32_t is_auto;
	uint32_t bookings; /* a futex, which rises as each round of booking starts and ends */
	/* For an exec, each GPU's number on the host plus one, or UNNUMBERED. Otherwise 0. */
	uint8_t numbers[PAGE_MAX_GPUS];
	uint64_t spare[8];
	struct limits_gpu gpus[PAGE_MAX_GPUS];
	uint64_t spare_end[240];
	uint64_t measured[][PAGE_SLOTS]; /* stamped figures, by GPU and slot */
};

/*
 * What a throttled process reports of its work on one GPU. No word is reset when the
 * slot gets a new owner, and none is a point in time: a tenant may have its own clock.
 */
struct progress {
	uint64_t busy; /* nanoseconds that finished work took, other contexts' turns included */
	uint16_t state;
	uint16_t starts; /* counts the times that it has queued work when it had none */
	uint32_t beat;   /* changes at least every 10 ms while state is not 0 */
};

#define PROGRESS_RUNNING 1 /* it has work on the GPU, or had a moment ago */
#define PROGRESS_WAITING 2 /* a launch waits at the gate */
#define PROGRESS_STUCK 4   /* its work is so late that it may be waiting for a launch */
#define PROGRESS_LIGHT 8   /* its latest work fits in the turns that the GPU gives it */

#define TRIMMED (UINT64_C(1) << 32)

/*
 * One process's memory on one GPU. Its charge is
 * reserved - released + managed + unseen.
 *
 * reserved and released only rise while the slot has one owner, and may wrap.
 * Memory enters reserved before the driver is asked for it, and released after
 * the driver has let it go, so their difference is never less than what NVML
 * sees of it.
 */
struct usage_account {
	uint64_t reserved;
	uint64_t released;
	uint64_t managed;  /* counts against the cap, but NVML does not see it */
	uint64_t estimate; /* a stamped figure */
	uint64_t busy;     /* not zero while the driver may hold less than the account says */
	uint64_t arriving; /* the part of the estimate that stands for a context not yet measured */
	uint64_t claim;    /* what its calls wait for that fits the cap, but not the lease */
	uint64_t want;     /* what they wait for that fits neither */
	uint64_t trimmed;  /* TRIMMED with the last loan.trims that it has obeyed, or 0 if it obeys
	                      none */
	uint64_t spare[3];
	uint64_t
	    light_busy; /* the part of progress.busy that ended while it was light: its own time */
	uint64_t waits; /* counts the times that it has synchronised, or rested, between launches */
	struct progress progress;
};

/*
 * A slot is alive while its process holds an open-file-description lock on the
 * slot's first byte. A process that takes a slot clears any dead one that
 * bears the same pid and namespace.
 */
struct usage_slot {
	uint32_t pid;           /* as the process sees it; 0 in a free slot, and written last */
	uint32_t has_vulkan;    /* it has made a Vulkan device */
	uint64_t pid_namespace; /* inode of /proc/self/ns/pid, or 0 if unknown */
	struct parking_report parking;
	uint64_t spare[3];
	struct usage_account accounts[]; /* in the order of limits_page.gpus */
};

/* PAGE_SLOTS slots follow, each with limits_page.gpu_count accounts. */
struct usage_page {
	uint64_t magic;
	uint32_t version;
	uint32_t slots_used; /* no slot at or past this index is in use */
	uint64_t refusals;
	uint64_t spare[13];
};

_Static_assert(sizeof(struct limits_gpu) == 128, "the layout is fixed");
_Static_assert(sizeof(struct limits_page) == 4096, "the layout is fixed");
_Static_assert(sizeof(struct usage_account) == 128, "the layout is fixed");
_Static_assert(sizeof(struct usage_slot) == 64, "the layout is fixed");
_Static_assert(sizeof(struct usage_page) == 128, "the layout is fixed");

#endif
