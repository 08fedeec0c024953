/*
 * What the simulator's server (the Go package, which plays the kernel module) shares with every
 * process that loads a simulated library: one sparse mapping, and requests over a socket.
 *
 * Nothing here is guarded by a lock. Each field has one writer or changes by one atomic step, so a
 * process that is killed or stopped at any instruction holds up nobody.
 */
#ifndef SIMGPU_STATE_H
#define SIMGPU_STATE_H

#include <stdbool.h>
#include <stdint.h>

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)
#define SWAP_IF(place, expected, value)                                                            \
	__atomic_compare_exchange_n(&(place), &(expected), value, false, __ATOMIC_SEQ_CST,         \
	                            __ATOMIC_SEQ_CST)

enum {
	MAX_CARDS = 16,
	MAX_ACCOUNTS = 8192, /* processes on one card */
	MAX_PROFILES = 8,
	MAX_INSTANCES = 15, /* GPU instance ids on one card */
	MAX_SLICES = 8,
	MAX_LANES = 4096,   /* contexts that have launched, on the node */
	MAX_MEMBERS = 2048, /* the same, on one card or partition */
	QUEUE_DEPTH = 1024,
	MAX_FLAGS = 4096,
	UUID_SIZE = 48,
	VERSION_SIZE = 32,
	UNIT_SHIFT = 16,    /* accounts count in units of 64 KiB */
	BACKING_SHIFT = 44, /* the part of the backing file that one process may use */
	NO_INSTANCE = -1,
};

enum health { HEALTHY, LOST, HUNG };
enum list { LIST_COMPUTE = 1, LIST_GRAPHICS = 2, LIST_MPS = 4 };

/* The server writes each library's copy of this into the file, in place of the marker. */
#define INSTALL_MARKER "simgpu: not installed in a driver root"
struct install {
	char root[128];
	uint64_t socket_dev, socket_ino;
	char missing[1024]; /* symbols that this driver lacks, each between spaces */
};

struct knobs {
	uint64_t module_cost;
	uint64_t context_ns, alloc_ns, turn_ns, switch_ns, event_ns;
	uint32_t events_skip_turn;
	uint32_t driver_unloaded, forks_keep_memory;
	uint32_t checkpoints_fail;
	uint64_t list_ns, used_ns;
	uint64_t checkpoint_ns, checkpoint_gib_ns, restore_gib_ns;
};

/* What one process holds on one card. */
struct account {
	uint64_t serial; /* the process, and the byte that it locks; 0 while unused */
	/*
	 * The high half is what the process holds. The low half is what it has freed and may take
	 * again without asking, unless the server has taken it back first.
	 */
	uint64_t units;
	uint64_t managed;
	uint32_t pid; /* in the server's pid namespace */
	uint32_t lists;
	uint32_t contexts;
	uint32_t hidden;
	int32_t instance, compute_instance;
	uint32_t utilization;
	uint32_t spare[3]; /* keeps neighbours off this cache line */
};

struct profile {
	uint32_t kind; /* NVML's enum value */
	uint32_t id;
	uint32_t slices, size, count, sms;
	uint32_t starts; /* a bit for each possible placement */
	uint64_t memory;
	char name[24];
};

struct compute_instance {
	uint32_t live, kind, slices, start;
	char uuid[UUID_SIZE];
};

struct instance {
	uint32_t live, profile, start;
	struct compute_instance parts[MAX_SLICES];
};

struct card {
	char name[64], uuid[UUID_SIZE];
	uint64_t total, reserved, context_cost;
	uint32_t minor, bus, pci_device, sms, cc_major, cc_minor, architecture, brand;
	uint32_t rank; /* its place in CUDA's default order */
	uint32_t health, no_device_memory, no_process_memory, list_growth;
	uint32_t compute_mode, recovery_action, no_recovery_field, pinned_counts;
	uint32_t list_error, sample_growth, no_placements; /* a bit for each profile */
	uint64_t xid;                                      /* a count of errors << 32 | the last */
	uint64_t listings, locked_until;                   /* by whoever lists its processes */
	uint32_t mig_mode, mig_pending, profile_count;
	struct profile profiles[MAX_PROFILES];
	struct instance instances[MAX_INSTANCES];
	uint64_t sampled_us;
	uint32_t utilization, garbage;
	uint32_t account_count;
	struct account accounts[MAX_ACCOUNTS] __attribute__((aligned(64)));
};

#define NEVER UINT64_MAX
#define PENDING(index) ((uint64_t)1 << 63 | (index))

/* One piece of queued work. */
struct op {
	uint64_t ready; /* it cannot start before this time */
	uint64_t ns;
	uint64_t end; /* PENDING(its index), until whoever first sees it finish writes the time */
	uint32_t kernels;
	uint32_t step; /* if not 0: raises flag `mine` to this, and spins until `theirs` is there */
	uint16_t mine, theirs;
};

struct member {
	uint32_t lane;
	uint64_t head, head_ns; /* the first unfinished op, and how long it has run */
	uint64_t busy_ns, kernels;
};

/* Where a card or partition stood at one moment. A published snapshot never changes. */
struct snapshot {
	uint64_t time, turn_left, switch_left;
	uint32_t current, count;
	struct member members[MAX_MEMBERS];
};

/* One context's queue. Only its process writes it, apart from the ops' end times. */
struct lane {
	uint64_t tail;
	struct op ops[QUEUE_DEPTH];
};

enum { MAX_ENGINES = MAX_CARDS * MAX_INSTANCES };

struct state {
	char version[VERSION_SIZE];
	uint64_t pid_namespace;
	uint32_t card_count, instant, cgroup_limits;
	struct knobs knobs;
	struct card cards[MAX_CARDS];
	uint32_t flags[MAX_FLAGS];
	/* For each card or partition: a count of changes << 16 | its published snapshot. */
	uint64_t engines[MAX_ENGINES];
	struct lane lanes[MAX_LANES];
	/* Each lane drafts in a pair of its own, and the server in a pair for each engine. */
	struct snapshot snapshots[2 * (MAX_LANES + MAX_ENGINES)];
};

enum verb {
	ASK_FILES,      /* -> the state and the backing file */
	ASK_ENROL,      /* -> serial. The process lives as long as this connection. */
	ASK_ACCOUNT,    /* instance, compute instance, lists -> account */
	ASK_GROW,       /* units */
	ASK_ROOM,       /* -> bytes left under the caller's cgroup limit */
	ASK_EXPORT,     /* units, three words to keep -> a descriptor that keeps the memory alive */
	ASK_IMPORT,     /* that descriptor's inode -> card, the three words */
	ASK_SETTLE,     /* frees what nobody refers to any more */
	ASK_OPEN_LANE,  /* -> lane, engine */
	ASK_CLOSE_LANE, /* lane */
	ASK_ADVANCE,    /* brings every engine up to now */
	ASK_SET_LIMIT,  /* cgroup inode, soft, hard */
	ASK_GET_LIMIT,  /* cgroup inode -> soft, hard, used */
	ASK_MIG_MODE,   /* mode -> activation status */
	ASK_CREATE_INSTANCE,  /* profile, start or -1 -> id */
	ASK_DESTROY_INSTANCE, /* id */
	ASK_CREATE_PART,      /* id, kind, slices, possible starts -> id */
	ASK_DESTROY_PART,     /* id, id */
};

/* The server's refusals are NVML's codes. */
enum refusal {
	GRANTED = 0,
	REFUSED_ARGUMENT = 2,
	REFUSED_UNSUPPORTED = 3,
	REFUSED_PERMISSION = 4,
	REFUSED_NOT_FOUND = 6,
	REFUSED_NO_DRIVER = 9,
	REFUSED_RESET_REQUIRED = 16,
	REFUSED_IN_USE = 19,
	REFUSED_MEMORY = 20,
	REFUSED_RESOURCES = 23,
};

/* A request, and its answer, in which `verb` is an enum refusal. */
struct message {
	uint32_t verb, card;
	uint64_t words[4];
};

#endif
