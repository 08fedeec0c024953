#include "common/share.h"

#include "common/loader.h"
#include "common/say.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Six of the limiter's periods. */
#define SAMPLE_TIMEOUT (300 * MILLISECOND)

struct share share;

static struct {
	char path[PATH_MAX];
	uint64_t inode;
} usage_file;

/* Both pages begin like this. */
struct header {
	uint64_t magic;
	uint32_t version;
};

static const char damaged[] = "it is damaged, or is not one of our pages";

static void *unusable(const char *path, const char *why)
{
	say("cannot use %s: %s. No GPU can be used without its cap; "
	    "start the container or `gpu-shared exec` again.",
	    path, why);
	return NULL;
}

static const char *fault_in(int fd, uint64_t magic, size_t size)
{
	struct header header;

	if (pread(fd, &header, sizeof(header), 0) != sizeof(header) || header.magic != magic ||
	    header.version == 0)
		return damaged;
	if (header.version > PAGE_VERSION)
		return "it was made by a newer gpu-shared than this library";
	return lseek(fd, 0, SEEK_END) < (off_t)size ? damaged : NULL;
}

static void *map_page(const char *path, bool writable, uint64_t magic, size_t size)
{
	int fd = open(path, (writable ? O_RDWR : O_RDONLY) | O_CLOEXEC);

	if (fd < 0)
		return unusable(path, strerror(errno));

	const char *fault = fault_in(fd, magic, size);
	void *page = mmap(NULL, size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, fd, 0);

	if (page == MAP_FAILED && !fault)
		fault = strerror(errno);
	close(fd);
	return fault ? unusable(path, fault) : page;
}

static void use_pages(const struct limits_page *limits, struct usage_page *usage)
{
	share.limits = limits;
	STORE(share.usage, usage);
}

static size_t limits_size(void)
{
	return sizeof(struct limits_page) + share.gpu_count * sizeof(share.limits->measured[0]);
}

static size_t usage_size(void)
{
	return sizeof(struct usage_page) + PAGE_SLOTS * share.slot_size;
}

static void count_gpus(unsigned count)
{
	share.gpu_count = count;
	share.slot_size = sizeof(struct usage_slot) + count * sizeof(struct usage_account);
}

bool share_map(const char *limits_path, const char *usage_path, uint64_t inode)
{
	/* The head of the limits page tells how long both pages are. */
	struct limits_page *head = map_page(limits_path, false, PAGE_LIMITS_MAGIC, sizeof(*head));

	if (!head)
		return false;
	count_gpus(head->gpu_count);
	munmap(head, sizeof(*head));
	if (share.gpu_count > PAGE_MAX_GPUS)
		return unusable(limits_path, damaged);
	(void)snprintf(usage_file.path, sizeof(usage_file.path), "%s", usage_path);
	usage_file.inode = inode;

	const struct limits_page *limits =
	    map_page(limits_path, false, PAGE_LIMITS_MAGIC, limits_size());

	if (limits)
		use_pages(limits, map_page(usage_path, true, PAGE_USAGE_MAGIC, usage_size()));
	return share.usage != NULL;
}

bool share_make_bare(const uint8_t (*uuids)[16], unsigned count)
{
	count_gpus(count);

	struct limits_page *limits =
	    mmap(NULL, limits_size() + usage_size(), PROT_READ | PROT_WRITE,
	         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (limits == MAP_FAILED)
		return false;
	for (unsigned gpu = 0; gpu < count; gpu++) {
		memcpy(limits->gpus[gpu].uuid, uuids[gpu], 16);
		limits->gpus[gpu].cap = UINT64_C(1) << 60;
	}
	share.is_bare = true;
	use_pages(limits, (struct usage_page *)((char *)limits + limits_size()));
	return true;
}

static void map_own_folder(void)
{
	char limits_path[PATH_MAX];
	char usage_path[PATH_MAX];

	loader_path(limits_path, "limits");
	loader_path(usage_path, "usage");
	share_map(limits_path, usage_path, 0);
}

bool share_open(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	if (!JOINS)
		pthread_once(&once, map_own_folder);
	return LOAD(share.usage) != NULL;
}

uint64_t inode_of(const char *path)
{
	struct stat status;

	/* glibc has had a function named stat only since 2.33. */
	return syscall(SYS_newfstatat, AT_FDCWD, path, &status, 0) ? 0 : status.st_ino;
}

const char *share_usage_path(void)
{
	/* The program may have closed our descriptor, and opened another file under its number. */
	return !usage_file.inode || inode_of(usage_file.path) == usage_file.inode ? usage_file.path
	                                                                          : "";
}

void share_notify(void)
{
	utimensat(AT_FDCWD, share_usage_path(), NULL, 0);
}

bool share_find_gpu(const uint8_t uuid[16], unsigned *gpu)
{
	for (*gpu = 0; *gpu < share.gpu_count; (*gpu)++)
		if (memcmp(share.limits->gpus[*gpu].uuid, uuid, 16) == 0)
			return true;
	return false;
}

/* The count at which the limiter was last found standing still. */
static uint64_t stalled_at[PAGE_MAX_GPUS];

bool limiter_may_be_sampling(unsigned gpu)
{
	return LOAD(share.limits->gpus[gpu].samples) != LOAD(stalled_at[gpu]);
}

bool limiter_await_sample(unsigned gpu)
{
	uint64_t samples = LOAD(share.limits->gpus[gpu].samples);
	int64_t deadline = now() + SAMPLE_TIMEOUT;

	while (samples != LOAD(stalled_at[gpu])) {
		sleep_for(2 * MILLISECOND);
		if (LOAD(share.limits->gpus[gpu].samples) != samples)
			return true;
		if (now() > deadline)
			STORE(stalled_at[gpu], samples);
	}
	return false;
}
