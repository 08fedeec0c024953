#include "link.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

/* NVIDIA's toolkit mounts this socket into every container that is given a GPU. */
#define SOCKET "/run/nvidia-persistenced/socket"

struct state *node;
int node_fd = -1, backing_fd = -1;

/* Not static or const, or the compiler would fold in the values that the server overwrites. */
struct install install = {.root = INSTALL_MARKER};

/* Where the driver root lies for this process: empty in a container. */
static char root[sizeof(((struct sockaddr_un *)0)->sun_path) - sizeof(SOCKET)];

/* glibc has exported stat only since 2.33. */
static bool inspect(int fd, const char *path, struct stat *info)
{
	return syscall(SYS_newfstatat, fd, path, info, AT_EMPTY_PATH) == 0;
}

uint64_t link_inode(int fd, const char *path)
{
	struct stat info;

	return inspect(fd, path, &info) ? info.st_ino : 0;
}

/* The socket is known by its inode, so that a real nvidia-persistenced is never spoken to. */
static bool try_root(const char *candidate)
{
	char path[PATH_MAX];
	struct stat info;

	if (strlen(candidate) >= sizeof(root))
		return false;
	(void)snprintf(path, sizeof(path), "%s" SOCKET, candidate);
	if (!inspect(AT_FDCWD, path, &info) || info.st_dev != install.socket_dev ||
	    info.st_ino != install.socket_ino)
		return false;
	memcpy(root, candidate, strlen(candidate) + 1);
	return true;
}

/* For a container that has the whole driver root mounted at some other path. */
static bool try_own_root(void)
{
	char path[PATH_MAX];
	Dl_info self;

	if (!dladdr(&install, &self) || !realpath(self.dli_fname, path))
		return false;

	char *libraries = strstr(path, "/usr/lib64/");

	if (!libraries)
		return false;
	*libraries = '\0';
	return try_root(path);
}

int link_dial(void)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};

	if (!node && !try_root("") && !try_root(install.root) && !try_own_root())
		return -1;
	(void)snprintf(address.sun_path, sizeof(address.sun_path), "%s" SOCKET, root);

	int connection = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);

	while (connection >= 0 && connect(connection, (void *)&address, sizeof(address)) < 0) {
		if (errno != EINTR) {
			close(connection);
			return -1;
		}
	}
	return connection;
}

/*
 * A client of a real driver keeps /dev/nvidiactl open, and so do the children that it forks. The
 * server takes a process for dead when the last copy of its connection closes.
 */
static void hold_driver_open(int connection)
{
	char path[PATH_MAX];

	(void)snprintf(path, sizeof(path), "%s/dev/nvidiactl", root);
	(void)open(path, O_PATH | O_CLOEXEC);
	if (LOAD(node->knobs.forks_keep_memory))
		(void)fcntl(connection, F_DUPFD_CLOEXEC, 0);
}

/* Listing a card's processes holds a lock that taking its memory needs. */
static void await_listing(const struct card *card)
{
	uint64_t end = LOAD(card->locked_until), now = end ? link_now() : 0;

	if (end > now)
		link_sleep(end - now);
}

enum refusal link_ask(int connection, struct message *message, int *fds)
{
	union {
		struct cmsghdr header;
		char room[CMSG_SPACE(2 * sizeof(int))];
	} control;
	struct iovec body = {message, sizeof(*message)};
	struct msghdr answer = {.msg_iov = &body,
	                        .msg_iovlen = 1,
	                        .msg_control = &control,
	                        .msg_controllen = sizeof(control)};

	if (message->verb == ASK_ENROL)
		hold_driver_open(connection);
	if (message->verb == ASK_GROW)
		await_listing(&node->cards[message->card]);
	if (TEMP_FAILURE_RETRY(send(connection, message, sizeof(*message), MSG_NOSIGNAL)) < 0 ||
	    TEMP_FAILURE_RETRY(recvmsg(connection, &answer, MSG_CMSG_CLOEXEC)) != sizeof(*message))
		return REFUSED_NO_DRIVER;
	if (answer.msg_flags & MSG_CTRUNC)
		return REFUSED_RESOURCES;
	if (fds && CMSG_FIRSTHDR(&answer))
		memcpy(fds, CMSG_DATA(&control.header), control.header.cmsg_len - CMSG_LEN(0));
	return message->verb;
}

enum refusal link_ask_once(struct message *message)
{
	int connection = link_dial();

	if (connection < 0)
		return REFUSED_NO_DRIVER;

	enum refusal answer = link_ask(connection, message, NULL);

	close(connection);
	return answer;
}

bool link_open(void)
{
	if (node)
		return true;

	int connection = link_dial(), fds[2] = {-1, -1};

	if (connection < 0)
		return false;

	enum refusal answer = link_ask(connection, &(struct message){.verb = ASK_FILES}, fds);

	close(connection);
	if (answer != GRANTED)
		return false;

	void *mapping = mmap(NULL, sizeof(*node), PROT_READ | PROT_WRITE, MAP_SHARED, fds[0], 0);

	if (mapping == MAP_FAILED) {
		close(fds[0]);
		close(fds[1]);
		return false;
	}
	madvise(mapping, sizeof(*node), MADV_DONTDUMP);
	node_fd = fds[0];
	backing_fd = fds[1];
	node = mapping;
	return true;
}

bool link_lacks(const char *symbol)
{
	char word[128];

	if (!install.missing[0])
		return false;
	(void)snprintf(word, sizeof(word), " %s ", symbol);
	return strstr(install.missing, word);
}

/*
 * No kernel driver stands behind the nodes, so one that the device cgroup allows fails with ENXIO
 * and one that it denies with EPERM. The driver root itself may lie on a nodev mount: EACCES.
 */
static bool may_open(const char *name)
{
	char path[PATH_MAX];

	(void)snprintf(path, sizeof(path), "%s/dev/%s", root, name);

	/* A real capability node has the mode 0444. */
	int fd = open(path, (strstr(name, "-caps/") ? O_RDONLY : O_RDWR) | O_CLOEXEC);

	if (fd < 0)
		return errno == ENXIO || (errno == EACCES && root[0]);
	close(fd);
	return true;
}

static bool may_open_numbered(const char *prefix, uint32_t minor)
{
	char name[64];

	(void)snprintf(name, sizeof(name), "%s%u", prefix, minor);
	return may_open(name);
}

bool link_may_use_driver(void)
{
	return may_open("nvidiactl");
}

bool link_may_use_card(const struct card *card)
{
	return may_open_numbered("nvidia", card->minor);
}

bool link_may_use_partition(const struct card *card, int instance, int part)
{
	/* As in mig-minors: after config and monitor, each instance and then its parts. */
	uint32_t minor = 3 + (card->minor * MAX_INSTANCES + instance) * (1 + MAX_SLICES);

	return may_open_numbered("nvidia-caps/nvidia-cap", minor) &&
	       may_open_numbered("nvidia-caps/nvidia-cap", minor + 1 + part);
}

uint64_t link_used(const struct card *card, int instance)
{
	uint64_t used = 0;

	for (uint32_t i = 0, count = LOAD(card->account_count); i < count; i++)
		if (instance == NO_INSTANCE || card->accounts[i].instance == instance)
			used += account_held(&card->accounts[i]);
	return used;
}

uint64_t link_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

void link_spin(uint64_t ns)
{
	for (uint64_t end = ns ? link_now() + ns : 0; end && link_now() < end;)
		;
}

void link_sleep(uint64_t ns)
{
	struct timespec left = {(time_t)(ns / 1000000000), (long)(ns % 1000000000)};

	while (ns && nanosleep(&left, &left) < 0 && errno == EINTR)
		;
}
