#include "common/slots.h"

#include "common/say.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static bool try_lock(int fd, unsigned index, short type)
{
	struct flock lock = {
	    .l_type = type,
	    .l_whence = SEEK_SET,
	    .l_start = (char *)slot_at(index) - (char *)share.usage,
	    .l_len = 1,
	};

	return fcntl(fd, F_OFD_SETLK, &lock) == 0;
}

bool slots_clear_dead(void)
{
	/* Opened each time, since programs close descriptors that they do not know. */
	int fd = open(share_usage_path(), O_RDONLY | O_CLOEXEC);
	bool found = false;

	if (fd < 0)
		return false;
	for (unsigned index = 0; index < slots_used(); index++) {
		if (!LOAD(slot_at(index)->pid) || !try_lock(fd, index, F_RDLCK))
			continue;
		STORE(slot_at(index)->pid, 0);
		try_lock(fd, index, F_UNLCK);
		found = true;
	}
	close(fd);
	return found;
}

/* Returns 0, or an errno: EAGAIN if every slot is taken. */
static int lock_free_slot(int fd, unsigned *index)
{
	for (*index = 0; *index < PAGE_SLOTS; (*index)++) {
		if (LOAD(slot_at(*index)->pid))
			continue;
		if (try_lock(fd, *index, F_WRLCK))
			return 0;
		if (errno != EAGAIN && errno != EACCES)
			return errno;
	}
	return EAGAIN;
}

/*
 * A mapping keeps the open file, and so its lock, once the descriptor is closed.
 * Unlike a descriptor, it can be kept from a forked child. Returns 0 or an errno.
 */
static int hold_for_life(int fd)
{
	void *mapping = mmap(NULL, 1, PROT_NONE, MAP_SHARED, fd, 0);

	if (mapping == MAP_FAILED)
		return errno;
	if (madvise(mapping, 1, MADV_DONTFORK) == 0)
		return 0;

	int error = errno;

	munmap(mapping, 1);
	return error;
}

uint64_t pid_namespace(void)
{
	return inode_of("/proc/self/ns/pid");
}

static void claim_slot(unsigned index)
{
	struct usage_slot *slot = slot_at(index);
	uint32_t used = LOAD(share.usage->slots_used);

	STORE(slot->pid, 0);
	STORE(slot->has_vulkan, false);
	for (unsigned gpu = 0; gpu < share.gpu_count; gpu++) {
		struct usage_account *account = &slot->accounts[gpu];

		STORE(account->estimate, stamped((stamp_of(LOAD(account->estimate)) | 1) + 1, 0));
		STORE(account->released, LOAD(account->reserved));
		STORE(account->managed, 0);
		STORE(account->busy, 0);
		STORE(account->arriving, 0);
		STORE(account->claim, 0);
		STORE(account->want, 0);
		STORE(account->trimmed, 0);
	}
	slot->parking = (struct parking_report){.activity = slot->parking.activity + 1,
	                                        .obstacle = JOINS ? OBSTACLE_NO_THREAD : 0};
	while (used <= index && !SWAP_IF(share.usage->slots_used, &used, index + 1))
		;
	STORE(slot->pid_namespace, pid_namespace());
	STORE(slot->pid, (uint32_t)getpid());
}

bool slots_take(unsigned *index)
{
	if (share.is_bare) {
		claim_slot(*index = 0);
		return true;
	}
	slots_clear_dead();

	int fd = open(share_usage_path(), O_RDWR | O_CLOEXEC);
	int error = fd < 0 ? errno : lock_free_slot(fd, index);

	if (fd >= 0) {
		if (!error)
			error = hold_for_life(fd);
		close(fd);
	}
	if (!error)
		claim_slot(*index);
	else if (error == EAGAIN)
		SAY_ONCE(
		    "share %.15s already has %d processes using CUDA, which is the most it can "
		    "hold. End some, or ask for another share.",
		    share.limits->share_id, PAGE_SLOTS);
	else
		SAY_ONCE("cannot take a slot in %s, so this process gets no GPU memory: %s.",
		         share_usage_path(), strerror(error));
	return !error;
}
