#include "common/join.h"

#include "common/say.h"
#include "common/share.h"

#include <errno.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* internal/layout has these too. */
#define STATE "/etc/gpu-shared/host/state"
#define ABSTRACT "\0gpu-shared"

/* An exec's command must not run without its cap, so it waits as long as exec itself does. */
#define EXEC_PATIENCE (15000 * MILLISECOND)

struct reply {
	char text[PATH_MAX];
	int pages[2];
};

/* Whoever listens on an abstract socket is to be root, which a user namespace shows as nobody. */
static bool may_be_daemon(int fd)
{
	const uid_t unmapped = 65534;
	struct ucred peer;
	socklen_t size = sizeof(peer);

	return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
	       (peer.uid == 0 || peer.uid == unmapped);
}

static bool sees_host(void)
{
	return access(STATE "/", F_OK) == 0;
}

static int connect_to_daemon(int64_t patience)
{
	struct sockaddr_un by_path = {AF_UNIX, STATE "/join.sock"};
	struct sockaddr_un abstract = {AF_UNIX, ABSTRACT};
	struct timeval timeout = {.tv_sec = 1 + 3 * patience / (1000 * MILLISECOND)};
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);

	if (fd < 0)
		return -1;
	setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout));
	setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
	if (sees_host() ? connect(fd, (struct sockaddr *)&by_path, sizeof(by_path)) == 0
	                : connect(fd, (struct sockaddr *)&abstract,
	                          sizeof(sa_family_t) + sizeof(ABSTRACT) - 1) == 0 &&
	                      may_be_daemon(fd))
		return fd;
	close(fd);
	return -1;
}

/* Gives the answer's first letter, or 0 if no daemon listens. */
static char ask(const void *question, size_t size, int64_t patience, struct reply *reply)
{
	union {
		struct cmsghdr header;
		char room[CMSG_SPACE(sizeof(reply->pages))];
	} control = {0};
	struct iovec text = {reply->text, sizeof(reply->text) - 1};
	struct msghdr message = {.msg_iov = &text,
	                         .msg_iovlen = 1,
	                         .msg_control = &control,
	                         .msg_controllen = sizeof(control)};
	int fd = connect_to_daemon(patience);

	*reply = (struct reply){.pages = {-1, -1}};
	if (fd < 0)
		return 0;
	send(fd, question, size, MSG_NOSIGNAL);
	shutdown(fd, SHUT_WR);

	ssize_t got = TEMP_FAILURE_RETRY(recvmsg(fd, &message, MSG_CMSG_CLOEXEC));

	close(fd);
	if (control.header.cmsg_type == SCM_RIGHTS &&
	    control.header.cmsg_len == CMSG_LEN(sizeof(reply->pages)))
		memcpy(reply->pages, CMSG_DATA(&control.header), sizeof(reply->pages));
	return (char)(got > 0 ? reply->text[0] : NOT_YET);
}

/* The usage page is opened again and again. Programs close descriptors that they do not know, so
 * its own path is the better way. */
static bool map_pages(const struct reply *reply)
{
	char limits[32];
	char usage[32];
	char on_host[PATH_MAX + sizeof("/usage")];

	(void)snprintf(limits, sizeof(limits), "/proc/self/fd/%d", reply->pages[0]);
	(void)snprintf(usage, sizeof(usage), "/proc/self/fd/%d", reply->pages[1]);
	(void)snprintf(on_host, sizeof(on_host), "%s/usage", reply->text + 1);

	uint64_t inode = inode_of(usage);
	bool by_path = inode_of(on_host) == inode;
	bool mapped = by_path ? share_map(limits, on_host, 0) : share_map(limits, usage, inode);

	close(reply->pages[0]);
	if (by_path || !mapped)
		close(reply->pages[1]);
	return mapped;
}

/* limiter/internal/tenant marks the processes of an exec in this way. */
bool is_under_exec(void)
{
	struct rlimit locks;

	return getrlimit(RLIMIT_LOCKS, &locks) == 0 && locks.rlim_cur >> 60 &&
	       locks.rlim_cur < INT64_MAX;
}

enum answer join(const uint8_t (*uuids)[16], unsigned count, int64_t patience)
{
	/* The lock is there from the daemon's first start after a boot. */
	bool has_daemon = access(STATE "/daemon.lock", F_OK) == 0;
	bool must_join = patience && is_under_exec() && (has_daemon || !sees_host());
	int64_t deadline = now() + (must_join ? EXEC_PATIENCE : patience);
	struct reply reply;

	for (;; sleep_for(50 * MILLISECOND)) {
		char answer = ask(uuids, 16 * (size_t)count, patience, &reply);

		if (answer == JOINED)
			return map_pages(&reply) ? JOINED : REFUSED;
		if (answer == NO_SHARE)
			return NO_SHARE;
		if (answer && answer != NOT_YET) {
			say("this process gets no GPU: %s",
			    answer == REFUSED ? reply.text + 1
			                      : "its user has too many connections to the daemon.");
			return REFUSED;
		}
		if (now() >= deadline || (!answer && !has_daemon && !must_join))
			break;
	}
	if (must_join)
		say("the daemon does not answer, so this process cannot learn the cap of its "
		    "`gpu-shared exec`, and gets no GPU. Start the daemon.");
	else if (count)
		say("the daemon does not answer, so this process has the GPUs with no share and no "
		    "cap.");
	return must_join ? REFUSED : NO_SHARE;
}
