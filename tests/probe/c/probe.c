/*
 * A CUDA and NVML client that does as it is told. Each argument is a command; with none, each line
 * of stdin is. Each command is answered with one line: "ok" and its values, or "error" and the code
 * that CUDA, NVML or the system gave. The commands are in the table at the end. Sizes are in bytes.
 *
 * It must build against glibc 2.17 and musl.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long u64;

enum {
	EXIT_MISUSE = 2,
	CU_MEM_ATTACH_GLOBAL = 1,
	CU_MEMPOOL_ATTR_RELEASE_THRESHOLD = 4,
	UUID_SIZE = 16
};

/* The values that follow "ok". */
static char values[4200];
#define VALUES(...) ((void)snprintf(values, sizeof(values), __VA_ARGS__))

struct library {
	const char *name;
	void *handle;
};

static struct library cuda = {.name = "libcuda.so.1"};
static struct library nvml = {.name = "libnvidia-ml.so.1"};

static _Noreturn void die(const char *what, const char *why)
{
	(void)fprintf(stderr, "probe: %s: %s\n", what, why);
	exit(EXIT_MISUSE);
}

static void *load(struct library *library, const char *path)
{
	if (!library->handle)
		library->handle = dlopen(path, RTLD_NOW);
	if (!library->handle)
		die(path, dlerror());
	return library->handle;
}

/* Every call made here takes integers and pointers only, so one unprototyped type serves all. */
typedef int entry_point();

static entry_point *find(struct library *library, const char *name)
{
	void *address = dlsym(load(library, library->name), name);

	if (!address)
		die(name, "no such symbol");
	return (entry_point *)address;
}

/* Returns from the command if the call fails. */
#define TRY(library, name, ...)                                                                    \
	do {                                                                                       \
		int result = find(&(library), #name)(__VA_ARGS__);                                 \
		if (result)                                                                        \
			return result;                                                             \
	} while (0)

static u64 number(const char *text)
{
	char *end;
	u64 value = strtoull(text, &end, 0);

	if (end == text || *end)
		die(text, "not a number");
	return value;
}

static int get_device(int *device, const char *ordinal)
{
	TRY(cuda, cuInit, 0U);
	TRY(cuda, cuDeviceGet, device, (int)number(ordinal));
	return 0;
}

static int do_driver(const char *path)
{
	load(&cuda, path);
	return 0;
}

static int do_symbol(const char *name)
{
	void *address = dlsym(load(&cuda, cuda.name), name);
	Dl_info info;

	if (!address || !dladdr(address, &info))
		return ENOENT;
	VALUES("%s", info.dli_fname);
	return 0;
}

static int do_count(const char *unused)
{
	int count = 0;

	(void)unused;
	TRY(cuda, cuInit, 0U);
	TRY(cuda, cuDeviceGetCount, &count);
	VALUES("%d", count);
	return 0;
}

static int do_uuid(const char *ordinal)
{
	unsigned char id[UUID_SIZE] = {0};
	int device = 0, failure = get_device(&device, ordinal);

	if (failure)
		return failure;
	TRY(cuda, cuDeviceGetUuid_v2, id, device);
	VALUES("GPU-%02x%02x%02x%02x-%02x%02x-%02x%02x-%02x%02x-%02x%02x%02x%02x%02x%02x", id[0],
	       id[1], id[2], id[3], id[4], id[5], id[6], id[7], id[8], id[9], id[10], id[11],
	       id[12], id[13], id[14], id[15]);
	return 0;
}

static int do_total(const char *ordinal)
{
	size_t total = 0;
	int device = 0, failure = get_device(&device, ordinal);

	if (failure)
		return failure;
	TRY(cuda, cuDeviceTotalMem_v2, &total, device);
	VALUES("%zu", total);
	return 0;
}

static int do_context(const char *ordinal)
{
	void *context = NULL;
	int device = 0, failure = get_device(&device, ordinal);

	if (failure)
		return failure;
	TRY(cuda, cuDevicePrimaryCtxRetain, &context, device);
	TRY(cuda, cuCtxSetCurrent, context);
	return 0;
}

static int do_meminfo(const char *unused)
{
	size_t spare = 0, total = 0;

	(void)unused;
	TRY(cuda, cuMemGetInfo_v2, &spare, &total);
	VALUES("%zu %zu", spare, total);
	return 0;
}

static int do_alloc(const char *size)
{
	u64 pointer = 0;

	TRY(cuda, cuMemAlloc_v2, &pointer, (size_t)number(size));
	VALUES("%llu", pointer);
	return 0;
}

static int do_managed(const char *size)
{
	u64 pointer = 0;

	TRY(cuda, cuMemAllocManaged, &pointer, (size_t)number(size), CU_MEM_ATTACH_GLOBAL);
	VALUES("%llu", pointer);
	return 0;
}

static int do_pool(const char *size)
{
	u64 pointer = 0, keep_all = ~0ULL;
	void *pool = NULL;
	int device = 0;

	TRY(cuda, cuCtxGetDevice, &device);
	TRY(cuda, cuDeviceGetDefaultMemPool, &pool, device);
	TRY(cuda, cuMemPoolSetAttribute, pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep_all);
	TRY(cuda, cuMemAllocAsync, &pointer, (size_t)number(size), NULL);
	TRY(cuda, cuMemFreeAsync, pointer, NULL);
	TRY(cuda, cuStreamSynchronize, NULL);
	return 0;
}

static int do_pinned(const char *size)
{
	void *pointer = NULL;

	TRY(cuda, cuMemHostAlloc, &pointer, (size_t)number(size), 0U);
	return 0;
}

static int do_free(const char *pointer)
{
	TRY(cuda, cuMemFree_v2, number(pointer));
	return 0;
}

/* A page of a seeded pattern starts every 16 MiB of a buffer, and the rest is zeros. */
enum { MARK = 4096, STRIDE = 16 << 20 };

static struct {
	u64 pointer, size, seed;
} marked;

static const u64 *mark_at(u64 offset)
{
	static u64 page[MARK / sizeof(u64)];

	for (size_t i = 0; i < MARK / sizeof(u64); i++)
		page[i] = (marked.seed + offset + i + 1) * 0x9e3779b97f4a7c15ULL;
	return page;
}

static int do_mark(const char *size)
{
	marked.size = number(size) / STRIDE * STRIDE;
	TRY(cuda, cuMemAlloc_v2, &marked.pointer, (size_t)marked.size);
	marked.seed = marked.pointer ^ (u64)getpid();
	for (u64 at = 0; at < marked.size; at += STRIDE)
		TRY(cuda, cuMemcpyHtoD_v2, marked.pointer + at, mark_at(at), (size_t)MARK);
	VALUES("%llu", marked.pointer);
	return 0;
}

/* It copies through an address from cuGetProcAddress, as the CUDA runtime does. */
static int do_check(const char *all)
{
	static char got[STRIDE], want[STRIDE];
	static entry_point *copy;
	size_t size = *all ? STRIDE : MARK;

	if (!copy)
		TRY(cuda, cuGetProcAddress_v2, "cuMemcpyDtoH", &copy, 12000, 0ULL, NULL);
	for (u64 at = 0; at < marked.size; at += STRIDE) {
		int result = copy(got, marked.pointer + at, size);

		memcpy(want, mark_at(at), MARK);
		if (result || memcmp(got, want, size) != 0)
			return result ? result : EILSEQ;
	}
	return 0;
}

static int do_call(const char *name)
{
	u64 out[16] = {0};

	return find(&cuda, name)(out, marked.pointer);
}

static int do_fill(const char *unused)
{
	size_t spare = 0, total = 0;
	u64 pointer = 0;

	(void)unused;
	TRY(cuda, cuMemGetInfo_v2, &spare, &total);
	if (spare)
		TRY(cuda, cuMemAlloc_v2, &pointer, spare);
	VALUES("%zu %llu", spare, pointer);
	return 0;
}

/* Code that loads lazily takes memory that no allocation shows. Only the simulator runs this. */
static int launch(const char *image, u64 nanoseconds)
{
	void *module = NULL, *kernel = NULL;
	void *parameters[] = {&nanoseconds};

	TRY(cuda, cuModuleLoadData, &module, image);
	TRY(cuda, cuModuleGetFunction, &kernel, module, "any");
	TRY(cuda, cuLaunchKernel, kernel, 1U, 1U, 1U, 1U, 1U, 1U, 0U, NULL, parameters, NULL);
	return 0;
}

static int do_load(const char *size)
{
	char image[40];

	(void)snprintf(image, sizeof(image), "code=%s", size);
	return launch(*size ? image : "any", 0);
}

static int do_queue(const char *nanoseconds)
{
	return launch("code=0", number(nanoseconds));
}

static int do_spin(const char *nanoseconds)
{
	int result = do_queue(nanoseconds);

	if (result == 0)
		TRY(cuda, cuStreamSynchronize, NULL);
	return result;
}

static int do_nvml(const char *index)
{
	struct {
		u64 total, spare, used;
	} memory = {0};
	void *device = NULL;

	TRY(nvml, nvmlInit_v2, 0);
	TRY(nvml, nvmlDeviceGetHandleByIndex_v2, (unsigned)number(index), &device);
	TRY(nvml, nvmlDeviceGetMemoryInfo, device, &memory);
	VALUES("%llu %llu %llu", memory.spare, memory.total, memory.used);
	return 0;
}

static int do_graphics(const char *index)
{
	struct {
		unsigned pid;
		u64 memory;
	} processes[16] = {{0}};
	unsigned count = 16;
	void *device = NULL;

	TRY(nvml, nvmlInit_v2, 0);
	TRY(nvml, nvmlDeviceGetHandleByIndex_v2, (unsigned)number(index), &device);
	TRY(nvml, nvmlDeviceGetGraphicsRunningProcesses, device, &count, processes);
	VALUES("%u %u", count, processes[0].pid);
	return 0;
}

static int let_go(void)
{
	void *context = NULL;
	int device = 0;

	TRY(cuda, cuCtxGetDevice, &device);
	TRY(cuda, cuCtxGetCurrent, &context);
	TRY(cuda, cuCtxPushCurrent_v2, context);
	TRY(cuda, cuCtxSynchronize, 0);
	TRY(cuda, cuMemFree_v2, marked.pointer);
	TRY(cuda, cuCtxPopCurrent_v2, &context);
	TRY(cuda, cuDevicePrimaryCtxRelease_v2, device);
	return 0;
}

static void tidy(void)
{
	if (let_go() != 0)
		_exit(EXIT_FAILURE);
}

static int do_tidy(const char *unused)
{
	(void)unused;
	return atexit(tidy);
}

static int do_open(const char *path)
{
	int fd = open(path, O_RDWR | O_CLOEXEC);

	return fd < 0 || close(fd) ? errno : 0;
}

static int do_pid(const char *unused)
{
	(void)unused;
	VALUES("%d", getpid());
	return 0;
}

static _Noreturn int do_wait(const char *unused)
{
	(void)unused;
	for (;;)
		pause();
}

static int do_fork(const char *unused)
{
	pid_t child = fork();

	if (child < 0)
		return errno;
	if (child == 0)
		do_wait(unused);
	VALUES("%d", child);
	return 0;
}

static _Noreturn int do_exit(const char *status)
{
	_exit((int)number(status));
}

static const struct {
	const char *name;
	int (*run)(const char *argument);
} commands[] = {
    {"driver", do_driver},     /* PATH: load this in place of libcuda.so.1; must come first */
    {"symbol", do_symbol},     /* NAME -> the file that defines it for the driver's users */
    {"count", do_count},       /* -> how many devices CUDA sees */
    {"uuid", do_uuid},         /* ORDINAL -> the device's UUID */
    {"total", do_total},       /* ORDINAL -> cuDeviceTotalMem */
    {"context", do_context},   /* ORDINAL: make the device's primary context current */
    {"meminfo", do_meminfo},   /* -> free, total */
    {"alloc", do_alloc},       /* SIZE -> pointer */
    {"managed", do_managed},   /* SIZE -> pointer */
    {"pool", do_pool},         /* SIZE: allocate from a pool and free, so that the pool keeps it */
    {"pinned", do_pinned},     /* SIZE: allocate pinned host memory */
    {"free", do_free},         /* POINTER */
    {"mark", do_mark},         /* SIZE: allocate, and write a pattern -> pointer */
    {"check", do_check},       /* [all]: compare the pattern's pages, or every byte */
    {"call", do_call},         /* NAME: call it with room for a result, and mark's pointer */
    {"queue", do_queue},       /* NANOSECONDS: spin, with no wait for the kernel */
    {"fill", do_fill},         /* allocate all that is reported free -> size, pointer */
    {"load", do_load},         /* [SIZE]: run a kernel of a new module, whose code takes that */
    {"spin", do_spin},         /* NANOSECONDS: run a simulated kernel of that length to its end */
    {"nvml", do_nvml},         /* INDEX -> free, total, used */
    {"graphics", do_graphics}, /* INDEX -> how many processes NVML says draw, and the first's pid */
    {"tidy", do_tidy},         /* at exit, free mark's buffer and the context, as a runtime does */
    {"open", do_open},         /* PATH: open it to read and write */
    {"pid", do_pid},           /* -> pid */
    {"fork", do_fork},         /* -> the pid of a child that waits */
    {"wait", do_wait},         /* wait for a signal; no reply */
    {"exit", do_exit},         /* STATUS: exit with no clean-up; no reply */
};

static void obey(char *line)
{
	char *argument = strchrnul(line, ' ');

	if (*argument)
		*argument++ = '\0';
	for (size_t i = 0; i < sizeof(commands) / sizeof(*commands); i++) {
		if (strcmp(line, commands[i].name) != 0)
			continue;
		values[0] = '\0';
		int failure = commands[i].run(argument);

		if (failure)
			printf("error %d\n", failure);
		else
			printf("ok%s%s\n", *values ? " " : "", values);
		(void)fflush(stdout);
		return;
	}
	die(line, "no such command");
}

int main(int argc, char **argv)
{
	char line[sizeof(values)];

	for (int i = 1; i < argc; i++)
		obey(argv[i]);
	while (argc == 1 && fgets(line, sizeof(line), stdin)) {
		*strchrnul(line, '\n') = '\0';
		obey(line);
	}
	return 0;
}
