#include "common/share.h"

#include "common/loader.h"
#include "common/say.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* Six of the limiter's periods. */
#define SAMPLE_TIMEOUT (300 * MILLISECOND)

struct share share;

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

static void map_pages(void)
{
	char path[PATH_MAX];

	loader_path(path, "limits");
	loader_path(share.usage_path, "usage");

	/* The head of the limits page tells how long both pages are. */
	struct limits_page *head = map_page(path, false, PAGE_LIMITS_MAGIC, sizeof(*head));

	if (!head)
		return;
	share.gpu_count = head->gpu_count;
	munmap(head, sizeof(*head));
	if (share.gpu_count > PAGE_MAX_GPUS) {
		unusable(path, damaged);
		return;
	}
	share.slot_size =
	    sizeof(struct usage_slot) + share.gpu_count * sizeof(struct usage_account);
	share.limits = map_page(path, false, PAGE_LIMITS_MAGIC,
	                        sizeof(*head) + share.gpu_count * sizeof(head->measured[0]));
	if (share.limits)
		share.usage = map_page(share.usage_path, true, PAGE_USAGE_MAGIC,
		                       sizeof(struct usage_page) + PAGE_SLOTS * share.slot_size);
}

bool share_open(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, map_pages);
	return share.usage != NULL;
}

void share_notify(void)
{
	utimensat(AT_FDCWD, share.usage_path, NULL, 0);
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
