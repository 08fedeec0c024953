/*
 * What every part of the simulated libcuda uses: the lock, devices, contexts and handles.
 *
 * One mutex guards all of a process's state. Exported functions take it with ENTER; every other
 * function expects it held, and only those that say that they wait ever let go of it.
 */
#ifndef SIMGPU_CUDA_DRIVER_H
#define SIMGPU_CUDA_DRIVER_H

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "../link/link.h"
#include "api.h"

#define API EXPORT CUresult
#define PER_THREAD __thread __attribute__((tls_model("initial-exec")))

#define REQUIRE(condition, error)                                                                  \
	do {                                                                                       \
		if (__builtin_expect(!(condition), 0))                                             \
			return CUDA_ERROR_##error;                                                 \
	} while (0)

#define TRY(call)                                                                                  \
	do {                                                                                       \
		CUresult failure = (call);                                                         \
		if (__builtin_expect(failure != CUDA_SUCCESS, 0))                                  \
			return failure;                                                            \
	} while (0)

extern pthread_mutex_t driver_lock;
extern bool driver_ready;

static inline void driver_leave(const int *guard UNUSED)
{
	pthread_mutex_unlock(&driver_lock);
}

/* Between cuCheckpointProcessLock and Unlock, every other call waits. */
extern bool calls_locked;
void checkpoint_await_unlock(void);

/* Set once the process has lent or borrowed memory, which no checkpoint can then hold. */
extern bool memory_is_shared;

/* Holds the lock until the function returns. */
#define ENTER()                                                                                    \
	ENTER_EVEN_IF_LOCKED();                                                                    \
	if (__builtin_expect(calls_locked, 0))                                                     \
	checkpoint_await_unlock()

#define ENTER_EVEN_IF_LOCKED()                                                                     \
	REQUIRE(LOAD(driver_ready), NOT_INITIALIZED);                                              \
	__attribute__((cleanup(driver_leave))) const int guard UNUSED =                            \
	    pthread_mutex_lock(&driver_lock)

/* A real driver's versions of one call lie at different addresses, so these are not aliases. */
#define SAME_AS(target, name, args, ...)                                                           \
	API name(__VA_ARGS__)                                                                      \
	{                                                                                          \
		return target args;                                                                \
	}

/* Begins a function whose stream is `handle`, and defines its _ptsz twin. */
#define STREAM_API(name, args, ...)                                                                \
	API name(__VA_ARGS__);                                                                     \
	API name##_ptsz(__VA_ARGS__)                                                               \
	{                                                                                          \
		handle = handle ? handle : CU_STREAM_PER_THREAD;                                   \
		return name args;                                                                  \
	}                                                                                          \
	API name(__VA_ARGS__)

enum kind {
	KIND_CONTEXT,
	KIND_GREEN,
	KIND_STREAM,
	KIND_EVENT,
	KIND_MODULE,
	KIND_FUNCTION,
	KIND_POOL,
	KIND_PHYSICAL,
	KIND_ARRAY,
	KIND_GRAPH,
	KIND_EXEC,
	KIND_NODE,
	KINDS,
	KIND_MAGIC = 0x51300,
};

/*
 * The head of whatever a handle points to. Its memory is only ever reused for the same kind, so a
 * stale handle is refused or names a newer object, as with a real driver, and never crashes.
 */
struct object {
	uint32_t magic;
	struct context *context; /* whose end destroys it, if any */
	LIST_ENTRY(object) link;
};
LIST_HEAD(objects, object);

void *object_new(enum kind kind, size_t size, struct context *context);
void object_free(void *object);

static inline bool object_is(const void *handle, enum kind kind)
{
	return (uintptr_t)handle >= 4096 &&
	       ((const struct object *)handle)->magic == KIND_MAGIC + kind;
}

/* Aborts when the host has no memory: a test could conclude nothing from what followed. */
void *host_alloc(size_t size);
void *host_grow(void *old, size_t count, size_t size);

static inline uint64_t round_up(uint64_t size, uint64_t step)
{
	return (size + step - 1) / step * step;
}

static inline uint64_t greater(uint64_t a, uint64_t b)
{
	return a > b ? a : b;
}

/* Memory that is taken from the card in chunks and kept: a pool's, or a device's for graphs. */
struct reserve {
	uint64_t used, used_high, reserved, reserved_high;
};

struct device {
	struct card *card;
	int instance, part;
	struct account *account; /* from its first use */
	struct context *primary;
	unsigned retains;
	struct reserve graph_memory;
};

/* It needs driver_lock. */
CUresult process_enrol(void);

extern struct device devices[MAX_CARDS];
extern int device_count;

CUresult device_get(CUdevice ordinal, struct device **out);
uint64_t device_capacity(const struct device *device);
uint32_t device_sms(const struct device *device);
uint32_t device_threads_on_sm(const struct device *device);
void devices_find(void);
void uuid_bytes(const char *text, unsigned char *out);

/* Asks the server, on the connection that stands for this process's life. */
enum refusal device_ask(const struct device *device, struct message *message, int *fds);
extern uint64_t process_serial;

CUresult account_open(struct device *device);
/* A process has one account on a card, for CUDA and Vulkan together. */
struct account *account_find(struct card *card);
CUresult account_open_in(struct device *device, uint32_t lists);
CUresult account_take(struct device *device, uint64_t bytes);
void account_give(struct device *device, uint64_t bytes);
void account_add_managed(struct device *device, uint64_t bytes);

enum heap_kind {
	HEAP_DEVICE,
	HEAP_MANAGED,
	HEAP_HOST,
	CONTEXT_HEAPS,
	HEAP_POOL,
	HEAP_GRAPH,
	HEAP_IMPORTED,
	HEAP_RESERVED,
};

/* Hands out addresses. The first two kinds also charge for the blocks that they use. */
struct heap {
	enum heap_kind kind;
	struct device *device;
	struct context *context;
	struct pool *pool;
	LIST_HEAD(, span) spans;
	struct span *open;   /* the shared block that is being filled */
	struct holes *holes; /* freed pieces of shared blocks, by size */
};

struct stream {
	struct object object;
	unsigned flags;
	int priority;
	pthread_t thread; /* if it is a thread's default stream */
	uint64_t mark;    /* its work is done when the queue has retired this many ops */
	struct green *green;
	struct capture *capture;
	unsigned seat; /* its place among the capture's streams */
};

/* A context's work runs in the order in which it was queued, whatever the stream. */
struct queue {
	struct lane *lane; /* from its first use */
	uint32_t lane_index, engine;
	uint64_t tail, retired;
	uint64_t last_blocker; /* a mark: ops before it may be waiting for someone else */
	uint64_t nudged;
	struct event **events; /* by slot */
};

enum { LIMITS = 7 };

struct context {
	struct object object;
	uint64_t id; /* new each time that it is made active; 0 while it is not */
	struct device *device;
	unsigned flags;
	uint64_t unseen; /* itself, its limits and its code */
	size_t limits[LIMITS];
	struct heap heaps[CONTEXT_HEAPS];
	struct objects objects;
	struct stream legacy;
	uint64_t barrier; /* a mark: the legacy stream's last op, which blocking streams wait for */
	struct queue queue;
	LIST_ENTRY(context) active;
};

extern LIST_HEAD(contexts, context) active_contexts;

/* A green context works in its device's primary context. At most one thread may have it current. */
struct green {
	struct object object;
	struct context *primary;
	bool is_current;
};

/* While a green context is current, current_context is its primary one. */
extern PER_THREAD struct context *current_context;
extern PER_THREAD struct green *current_green;

static inline CUresult context_check(const struct context *context)
{
	REQUIRE(context, INVALID_CONTEXT);
	REQUIRE(context->id, CONTEXT_IS_DESTROYED);
	REQUIRE(LOAD(context->device->card->health) != LOST, UNKNOWN);
	return CUDA_SUCCESS;
}

/* ENTER, for a call that needs a context, which is then `context`. */
#define ENTER_CONTEXT()                                                                            \
	ENTER();                                                                                   \
	struct context *context = current_context;                                                 \
	TRY(context_check(context))

CUresult context_start(struct context *context, struct device *device);
void context_stop(struct context *context);
CUresult context_take(struct context *context, uint64_t bytes);
void context_give(struct context *context, uint64_t bytes);

/* Raises the stack limit to what a kernel needs, for every thread that the device can hold. */
CUresult context_grow_stack(struct context *context, size_t bytes);

API cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice ordinal);
API cuDevicePrimaryCtxRelease_v2(CUdevice ordinal);

#endif
