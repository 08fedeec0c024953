// go:build linux

#include "native.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* How the process was started. */
static sigset_t ignored, blocked;
static struct rlimit open_files;
static char **arguments;

static struct sigaction go_action[NSIG];
static int caught_pipe;

__attribute__((constructor)) static void remember(__attribute__((unused)) int argc, char **argv)
{
	struct sigaction action;

	for (int s = 1; s < NSIG; s++)
		if (sigaction(s, NULL, &action) == 0 && action.sa_handler == SIG_IGN)
			sigaddset(&ignored, s);
	sigprocmask(SIG_BLOCK, NULL, &blocked);
	getrlimit(RLIMIT_NOFILE, &open_files);
	arguments = argv;
}

static bool is_fault(int s)
{
	return s == SIGSEGV || s == SIGBUS || s == SIGFPE || s == SIGILL || s == SIGTRAP;
}

static void handle(int s, siginfo_t *info, void *context)
{
	int saved = errno;
	struct timespec now;

	/* Go preempts with SIGURG and panics on faults, and a write to a closed pipe sends SIGPIPE.
	 */
	if (info->si_code > 0 ? is_fault(s) : info->si_pid == getpid()) {
		if (s != SIGPIPE && go_action[s].sa_flags & SA_SIGINFO)
			go_action[s].sa_sigaction(s, info, context);
		return;
	}
	clock_gettime(CLOCK_MONOTONIC, &now);

	struct caught caught = {s, info->si_code, info->si_pid,
	                        now.tv_sec * INT64_C(1000000000) + now.tv_nsec,
	                        (uintptr_t)info->si_value.sival_ptr};

	/* The pipe is full only if thousands of signals wait. */
	__attribute__((unused)) ssize_t written = write(caught_pipe, &caught, sizeof(caught));

	errno = saved;
}

static void catch_one(int s)
{
	struct sigaction action = {.sa_sigaction = handle,
	                           .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART};

	sigfillset(&action.sa_mask);
	sigaction(s, &action, NULL);
}

static void restore_one(int s)
{
	(void)signal(s, sigismember(&ignored, s) == 1 ? SIG_IGN : SIG_DFL);
}

void restore_signals(int pipe)
{
	caught_pipe = pipe;
	for (int s = 1; s < NSIG; s++) {
		sigaction(s, NULL, &go_action[s]);
		if (is_fault(s) || s == SIGURG || s == SIGPIPE || s == SIGCHLD ||
		    sigismember(&blocked, s) == 1)
			catch_one(s);
		else
			restore_one(s);
	}
}

void catch_signals(void)
{
	for (int s = 1; s < NSIG; s++)
		catch_one(s);
	pthread_sigmask(SIG_UNBLOCK, &blocked, NULL);
}

void suffer(int s)
{
	sigset_t only;

	sigemptyset(&only);
	sigaddset(&only, s);
	pthread_sigmask(SIG_UNBLOCK, &only, NULL);
	(void)signal(s, SIG_DFL);
	(void)raise(s);
	catch_one(s);
}

void send_signal(int pid, const struct caught *caught)
{
	union sigval value;

	memcpy(&value, &caught->value, sizeof(value));
	if (caught->code == SI_QUEUE)
		sigqueue(pid, caught->signal, value);
	else
		kill(pid, caught->signal);
}

/* The child has every signal blocked, and may make only calls that are safe in a handler. */
static pid_t fork_blocked(long exit_signal)
{
	sigset_t all, before;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);

	pid_t pid = (pid_t)syscall(SYS_clone, exit_signal, 0L, 0L, 0L, 0L);

	if (pid != 0)
		pthread_sigmask(SIG_SETMASK, &before, NULL);
	return pid;
}

int fork_command(int socket, const char *path, char **argv, char **envp)
{
	pid_t parent = getpid();
	pid_t pid = fork_blocked(SIGCHLD);
	char go;

	if (pid != 0)
		return pid;
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	if (getppid() != parent || read(socket, &go, 1) != 1)
		_exit(1);
	for (int s = 1; s < NSIG; s++)
		restore_one(s);
	setrlimit(RLIMIT_NOFILE, &open_files);
	sigprocmask(SIG_SETMASK, &blocked, NULL);
	execvpe(path, argv, envp); /* which hands a script with no #! to the shell */

	int error = errno;

	_exit(write(socket, &error, sizeof(error)) < 0);
}

/* Under our name, `pkill gpu-shared` would look like a signal to the whole group. */
static void rename_witness(void)
{
	static const char name[] = "share-witness";
	size_t room = 0;

	prctl(PR_SET_NAME, name);
	for (char **argument = arguments; *argument; argument++)
		room += strlen(*argument) + 1;
	if (room == 0)
		return;
	memset(arguments[0], 0, room);
	memcpy(arguments[0], name, room < sizeof(name) ? room - 1 : sizeof(name));
}

/* Leaves the socket as descriptor 0, and /dev/null as 1 and 2. */
static void keep_only(int socket)
{
	enum { CLOSE_RANGE = 436 }; /* on every architecture, from Linux 5.9 */

	dup2(socket, 0);
	if (syscall(CLOSE_RANGE, 1, ~0U, 0) != 0)
		for (rlim_t fd = 1; fd < open_files.rlim_cur; fd++)
			close((int)fd);
	dup2(open("/dev/null", O_RDWR), 2);
}

static bool is_stopped(const char *stat)
{
	char text[128] = {0};
	int fd = open(stat, O_RDONLY);
	const char *name_end = read(fd, text, sizeof(text) - 1) > 0 ? strrchr(text, ')') : NULL;

	close(fd);
	return name_end && (name_end[2] == 'T' || name_end[2] == 't');
}

static int sender_of(int s)
{
	/* systemd and Slurm signal one process after the other, so ours may be on its way. */
	struct timespec grace = {.tv_nsec = s > 0 && s < SIGRTMIN ? 20000000 : 0};
	siginfo_t info;
	sigset_t only;
	int got;

	sigemptyset(&only);
	sigaddset(&only, s);
	while ((got = sigtimedwait(&only, &info, &grace)) < 0 && errno == EINTR)
		;
	return got == s ? info.si_pid : -1;
}

int fork_witness(int socket, char **successor)
{
	pid_t parent = getpid();
	pid_t pid = fork_blocked(0); /* so that wait4 counts it only if asked with __WALL */
	struct question question = {0};

	if (pid != 0)
		return pid;
	rename_witness();
	keep_only(socket);
	for (;;) {
		if (poll(&(struct pollfd){.events = POLLIN}, 1, question.stat[0] ? 100 : -1) <= 0) {
			if (question.stat[0] && !is_stopped(question.stat))
				kill(parent, SIGCONT);
			continue;
		}
		if (read(0, &question, sizeof(question)) != sizeof(question))
			break;

		int sender = sender_of(question.signal);

		if (write(0, &sender, sizeof(sender)) < 0)
			break;
	}
	if (successor) {
		/* Ignoring a signal drops one that is pending, and the session keeps more away. */
		setsid();
		for (int s = 1; s < NSIG; s++) {
			(void)signal(s, SIG_IGN);
			(void)signal(s, SIG_DFL);
		}
		execv("/proc/self/exe", successor);
	}
	_exit(0);
}

bool may_mount(void)
{
	int status;
	/* It sends no SIGCHLD, which an ignoring parent would take for leave to reap it. */
	long child = syscall(SYS_clone, 0, NULL, NULL, NULL, NULL);

	if (child == 0) {
		(void)prctl(PR_SET_DUMPABLE, 0);
		_exit(unshare(CLONE_NEWNS) || mount("", "/", "", MS_REC | MS_SLAVE, ""));
	}
	while (child > 0 && waitpid((pid_t)child, &status, __WALL) < 0)
		if (errno != EINTR)
			return false;
	return child > 0 && status == 0;
}
