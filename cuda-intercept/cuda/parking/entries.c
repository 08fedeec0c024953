/*
 * The exports of the build for tenants that may be parked. Any call must be able to wake the
 * tenant, so each name of the driver has an entry here, which counts the call as under way
 * and passes it to our hook or to the driver. Other tenants load a build without this folder.
 *
 * An entry does not know its parameters. It passes on all the registers and stack words that
 * any call of the driver's could use, which is sound in the x86-64 and AArch64 conventions:
 * the caller clears the stack words away, and the callee ignores those that it does not take.
 */
#include "cuda/memory/trimmer.h"
#include "cuda/parking/away.h"
#include "cuda/parking/checkpoint.h"
#include "cuda/parking/inflight.h"
#include "page.h"

/* UNHOOKED(X), which the build makes from unhooked.txt. */
#include <unhooked.h>

#include <string.h>

/* clang-format off */
#define FEW_PARAMETERS long a, long b, long c, long d, long e, long f
#define FEW_ARGUMENTS a, b, c, d, e, f
#define HOOK_PARAMETERS FEW_PARAMETERS, long g, long h, long i, long j, long k
#define HOOK_ARGUMENTS FEW_ARGUMENTS, g, h, i, j, k
/* The most are the 16 of cuTensorMapEncodeIm2colWide, and two floats. */
#define ALL_PARAMETERS HOOK_PARAMETERS, long l, long m, long n, long o, long p, long q, long r, double x, double y
#define ALL_ARGUMENTS HOOK_ARGUMENTS, l, m, n, o, p, q, r, x, y
#define NO_MORE 0, 0, 0, 0, 0, 0, 0, 0, 0

#define TWELFTH(a, b, c, d, e, f, g, h, i, j, k, l, ...) l
#define COUNT_ARGUMENTS(...) TWELFTH(__VA_ARGS__, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0)

/* For the names of a newer driver, which a program can only have from cuGetProcAddress. */
#define SPARES_4(X, name) X(name##0) X(name##1) X(name##2) X(name##3)
#define SPARES_16(X, name) SPARES_4(X, name##0) SPARES_4(X, name##1) SPARES_4(X, name##2) SPARES_4(X, name##3)
#define SPARES_64(X, name) SPARES_16(X, name##0) SPARES_16(X, name##1) SPARES_16(X, name##2) SPARES_16(X, name##3)
#define SPARES(X) SPARES_64(X, spare0) SPARES_64(X, spare1) SPARES_64(X, spare2) SPARES_64(X, spare3)

#define EVERY_HOOK(X) HOOKED(X) HOOKED_NEWER(X) LAUNCHES(X)
#define INDEX(name, ...) INDEX_##name,
enum { EVERY_HOOK(INDEX) UNHOOKED(INDEX) SPARES(INDEX) ENTRIES, NAMED = INDEX_spare0000 };
/* clang-format on */

/* What must be done for a call, besides counting it as under way. */
enum role {
	PLAIN,
	FORBIDS_PARKING, /* once it has succeeded */
	TELLS_CONTEXT,   /* the thread's current one */
	CHANGES_CONTEXT,
	/* These need no cuInit and touch no card, so they are no work and wake nobody. NVML makes
	   some. */
	STATELESS,
	LOOKS_UP,
};

static struct target {
	function call;
	enum role role;
	uint32_t obstacle;
} targets[ENTRIES];

static const struct {
	const char *prefix;
	enum role role;
	uint32_t obstacle;
} roles[] = {
    {"cuLibraryGetManaged", FORBIDS_PARKING, OBSTACLE_MANAGED},
    {"cuIpc", FORBIDS_PARKING, OBSTACLE_SHARED},
    {"cuImportExternal", FORBIDS_PARKING, OBSTACLE_SHARED},
    {"cuMemExport", FORBIDS_PARKING, OBSTACLE_SHARED},
    {"cuMemGetHandleForAddressRange", FORBIDS_PARKING, OBSTACLE_SHARED},
    {"cuMemImport", FORBIDS_PARKING, OBSTACLE_SHARED},
    {"cuMemPoolExport", FORBIDS_PARKING, OBSTACLE_SHARED},
    {"cuMemPoolImport", FORBIDS_PARKING, OBSTACLE_SHARED},
    {"cuMulticastAddDevice", FORBIDS_PARKING, OBSTACLE_SHARED},
    {"cuMulticastCreate", FORBIDS_PARKING, OBSTACLE_SHARED},
    {"cuEGLStream", FORBIDS_PARKING, OBSTACLE_GRAPHICS},
    {"cuGL", FORBIDS_PARKING, OBSTACLE_GRAPHICS},
    {"cuGraphics", FORBIDS_PARKING, OBSTACLE_GRAPHICS},
    {"cuVDPAU", FORBIDS_PARKING, OBSTACLE_GRAPHICS},
    {"cuCheckpointProcessLock", FORBIDS_PARKING, OBSTACLE_CHECKPOINTS},
    {"cuCtxCreate", CHANGES_CONTEXT, 0},
    {"cuCtxDestroy", CHANGES_CONTEXT, 0},
    {"cuCtxDetach", CHANGES_CONTEXT, 0},
    {"cuCtxGetCurrent", TELLS_CONTEXT, 0},
    {"cuCtxPopCurrent", CHANGES_CONTEXT, 0},
    {"cuCtxPushCurrent", CHANGES_CONTEXT, 0},
    {"cuCtxSetCurrent", CHANGES_CONTEXT, 0},
    {"cuDriverGetVersion", STATELESS, 0},
    {"cuGetError", STATELESS, 0},
    {"cuGetExportTable", STATELESS, 0},
    {"cuGetProcAddress", LOOKS_UP, 0},
};

static const char *name_of(const struct target *target);
static void swap_for_entry(function *address);

/*
 * With its extra parameter no entry can reach this by a tail call, which would write to stack
 * words that the entry's caller may never have set aside.
 */
__attribute__((noinline)) static CUresult pass(ALL_PARAMETERS, const struct target *target)
{
	CUresult (*call)(ALL_PARAMETERS) = (CUresult(*)(ALL_PARAMETERS))target->call;
	bool was_held = false;
	CUcontext context;
	struct caller *self;
	CUresult result;

	if (target->role >= STATELESS) {
		result = call(ALL_ARGUMENTS);
		if (target->role == LOOKS_UP && result == CUDA_SUCCESS)
			swap_for_entry((function *)b);
		return result;
	}
	while (!(self = inflight_enter())) {
		/* Emptying a cache is not the program's work, and the process is not locked during
		 * it. */
		if (trimmer_is_asking_here())
			return call(ALL_ARGUMENTS);
		if (LOAD(inflight_barrier) == BARRIER_UP &&
		    away_answer(&(struct call){name_of(target), target->call, a, b, c}))
			return CUDA_SUCCESS;
		if ((result = checkpoint_await()) != CUDA_SUCCESS)
			return result;
		was_held = true;
	}
	if (was_held)
		away_catch_up();
	result = call(ALL_ARGUMENTS);
	if (target->role == FORBIDS_PARKING && result == CUDA_SUCCESS)
		checkpoint_rule_out(target->obstacle);
	else if (target->role == TELLS_CONTEXT && result == CUDA_SUCCESS)
		away_note_context(*(CUcontext *)a);
	else if (target->role == CHANGES_CONTEXT &&
	         driver.cuCtxGetCurrent(&context) == CUDA_SUCCESS)
		away_note_context(context);
	inflight_leave(self);
	return result;
}

#define HOOK_OF(name, ...) (function)(name),
static const function hooks[] = {EVERY_HOOK(HOOK_OF)};

/*
 * Launches and allocations go straight to their hooks, with only the arguments that those take.
 * So do cuCtxGetCurrent and cuCtxGetDevice, which a runtime asks several times for each launch.
 */
__attribute__((always_inline)) static inline CUresult pass_quickly(unsigned index, unsigned count,
                                                                   HOOK_PARAMETERS)
{
	const struct target *target = &targets[index];
	bool tells_context = index == INDEX_cuCtxGetCurrent;
	struct caller *self = tells_context || target->role == PLAIN ? inflight_enter() : NULL;

	if (!self) {
		if (count <= 6)
			return pass(FEW_ARGUMENTS, 0, 0, 0, 0, 0, NO_MORE, target);
		return pass(HOOK_ARGUMENTS, NO_MORE, target);
	}

	CUresult result = count <= 6 ? ((CUresult(*)(FEW_PARAMETERS))target->call)(FEW_ARGUMENTS)
	                             : ((CUresult(*)(HOOK_PARAMETERS))target->call)(HOOK_ARGUMENTS);

	if (tells_context && result == CUDA_SUCCESS)
		away_note_context(*(CUcontext *)a);
	inflight_leave(self);
	return result;
}

#define HOOK_ENTRY(name, ...)                                                                      \
	EXPORT CUresult entry_##name(HOOK_PARAMETERS) __asm__(#name);                              \
	CUresult entry_##name(HOOK_PARAMETERS)                                                     \
	{                                                                                          \
		return pass_quickly(INDEX_##name, COUNT_ARGUMENTS(__VA_ARGS__), HOOK_ARGUMENTS);   \
	}
#define LAUNCH_ENTRY(name, arguments, ...) HOOK_ENTRY(name, __VA_ARGS__)
#define DRIVER_ENTRY(name)                                                                         \
	CUresult entry_##name(ALL_PARAMETERS)                                                      \
	{                                                                                          \
		if (INDEX_##name == INDEX_cuCtxGetCurrent || INDEX_##name == INDEX_cuCtxGetDevice) \
			return pass_quickly(INDEX_##name, 1, HOOK_ARGUMENTS);                      \
		return pass(ALL_ARGUMENTS, &targets[INDEX_##name]);                                \
	}
#define NAMED_ENTRY(name)                                                                          \
	EXPORT CUresult entry_##name(ALL_PARAMETERS) __asm__(#name);                               \
	DRIVER_ENTRY(name)
#define SPARE_ENTRY(name) static DRIVER_ENTRY(name)

HOOKED(HOOK_ENTRY)
HOOKED_NEWER(HOOK_ENTRY)
LAUNCHES(LAUNCH_ENTRY)
UNHOOKED(NAMED_ENTRY)
SPARES(SPARE_ENTRY)

#define BIND(name, ...) {#name, &targets[INDEX_##name].call, (function)entry_##name},
static const struct binding bindings[] = {EVERY_HOOK(BIND) UNHOOKED(BIND) SPARES(BIND)};

__attribute__((constructor)) static void bind_entries(void)
{
	loader_bind("libcuda", bindings, NAMED, (function)driver_missing);
	/* What lies in the driver's place may be this library, which must not call itself. */
	if (targets[INDEX_cuInit].call == (function)driver_missing)
		inflight_set_barrier(BARRIER_BROKEN);
	for (size_t i = 0; i < COUNT_OF(hooks); i++)
		targets[i].call = hooks[i];
	for (size_t j = 0; j < COUNT_OF(roles); j++) {
		size_t length = strlen(roles[j].prefix);

		for (size_t i = 0; i < NAMED; i++)
			if (strncmp(bindings[i].name, roles[j].prefix, length) == 0)
				targets[i] = (struct target){targets[i].call, roles[j].role,
				                             roles[j].obstacle};
	}
}

static const char *name_of(const struct target *target)
{
	return bindings[target - targets].name;
}

static void swap_for_entry(function *address)
{
	for (size_t i = 0; i < ENTRIES && *address; i++) {
		function known = LOAD(targets[i].call);

		if (known == *address ||
		    (!known && (SWAP_IF(targets[i].call, &known, *address) || known == *address))) {
			*address = bindings[i].hook;
			return;
		}
	}
	if (*address)
		checkpoint_rule_out(OBSTACLE_UNSEEN_CALLS);
}
