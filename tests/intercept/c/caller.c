/*
 * Calls any function of libcuda.so.1 or libnvidia-ml.so.1 as it is told, and speaks
 * the probe's protocol. A line is one of:
 *
 *   THREAD FUNCTION ARGUMENT...  call on one of 16 threads; FUNCTION is a name or an address
 *   symbol NAME [LIBRARY]        the address that dlsym gives, and the file that it lies in
 *   keep WORD                    store a word for good, and give its address
 *   pid
 *   fork                         the child serves from here on, until it is told to leave
 *   leave
 *   orphan                       fork a child that lives until our input is closed
 *   exec                         become a new caller
 *   close-all                    close every descriptor but the first three
 *
 * An argument is a number, 'TEXT, or {WORD,...}: a pointer to 64-bit words, followed by
 * zeros. The reply to a call lists those words as the call left them.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <inttypes.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THREADS = 16, ARGUMENTS = 12, WORDS = 32 };

typedef uint64_t word;
typedef int (*function)(word, word, word, word, word, word, word, word, word, word, word, word);

static struct worker {
	sem_t start;
	int started;
} workers[THREADS];
static sem_t done;

static struct {
	function target;
	word arguments[ARGUMENTS];
	word memory[ARGUMENTS][WORDS];
	int given[ARGUMENTS];
	int result;
} call;

static char *next_word(void)
{
	return strtok(NULL, " \n");
}

static void *find(const char *name, const char *path)
{
	if (!path)
		path = strncmp(name, "nvml", 4) ? "libcuda.so.1" : "libnvidia-ml.so.1";

	void *library = dlopen(path, RTLD_NOW);

	if (!library)
		errx(1, "%s", dlerror());
	return dlsym(library, name);
}

static const char *file_of(const void *address)
{
	Dl_info info;

	return dladdr(address, &info) ? info.dli_fname : "-";
}

struct ipc_handle {
	char bytes[64];
};

/* The function `ipc-open` stands for the one call that takes a struct by value. */
static int ipc_open(word *address, const struct ipc_handle *handle)
{
	int (*real)(word *, struct ipc_handle, unsigned) = find("cuIpcOpenMemHandle_v2", NULL);

	return real(address, *handle, 1);
}

static function function_named(const char *name)
{
	if (*name <= '9')
		return (function)strtoull(name, NULL, 0);
	return strcmp(name, "ipc-open") ? find(name, NULL) : (void *)ipc_open;
}

static void make_call(void)
{
	const word *a = call.arguments;

	call.result =
	    call.target(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11]);
}

static void *work(void *data)
{
	struct worker *worker = data;

	for (;;) {
		sem_wait(&worker->start);
		make_call();
		sem_post(&done);
	}
	return NULL;
}

static void call_on(struct worker *worker)
{
	pthread_t thread;

	if (worker == workers) {
		make_call();
		return;
	}
	if (!worker->started++) {
		sem_init(&worker->start, 0, 0);
		if (pthread_create(&thread, NULL, work, worker) || pthread_detach(thread))
			errx(1, "cannot start a thread");
	}
	sem_post(&worker->start);
	sem_wait(&done);
}

static word parse_argument(char *text, int index)
{
	if (*text == '\'')
		return (word)(text + 1);
	if (*text != '{')
		return strtoull(text, NULL, 0);
	while (*text && *text != '}' && call.given[index] < WORDS)
		call.memory[index][call.given[index]++] = strtoull(text + 1, &text, 0);
	return (word)call.memory[index];
}

static void serve_call(const char *thread)
{
	const char *name = next_word();
	char *text;

	memset(&call, 0, sizeof(call));
	call.target = function_named(name);
	if (!call.target)
		errx(1, "there is no %s", name);
	for (int i = 0; i < ARGUMENTS && (text = next_word()); i++)
		call.arguments[i] = parse_argument(text, i);
	call_on(&workers[strtoul(thread, NULL, 0) % THREADS]);
	if (call.result) {
		printf("error %d\n", call.result);
		return;
	}
	printf("ok");
	for (int i = 0; i < ARGUMENTS; i++)
		for (int j = 0; j < call.given[i]; j++)
			printf(" %" PRIu64, call.memory[i][j]);
	printf("\n");
}

static void serve_symbol(void)
{
	const char *name = next_word();
	const void *address = find(name, next_word());
	const char *error = dlerror();

	/* Python's ctypes crashes on a null address that comes with no error. */
	if (!address && !error)
		errx(1, "%s is null, with no error", name);
	printf("ok %" PRIuPTR " %s\n", (uintptr_t)address, file_of(address));
}

static void serve_orphan(void)
{
	pid_t child = fork();

	if (!child) {
		close(STDOUT_FILENO);
		close(STDERR_FILENO);
		poll(&(struct pollfd){.fd = STDIN_FILENO}, 1, -1);
		_exit(0);
	}
	printf("ok %d\n", child);
}

static void serve(const char *command, char **argv)
{
	if (!strcmp(command, "pid")) {
		printf("ok %d\n", getpid());
	} else if (!strcmp(command, "symbol")) {
		serve_symbol();
	} else if (!strcmp(command, "keep")) {
		static word kept[1024];
		static unsigned count;
		word *place = &kept[count++ % 1024];

		*place = strtoull(next_word(), NULL, 0);
		printf("ok %" PRIuPTR "\n", (uintptr_t)place);
	} else if (!strcmp(command, "fork")) {
		waitpid(fork(), NULL, 0);
		printf("ok\n");
	} else if (!strcmp(command, "leave")) {
		_exit(0);
	} else if (!strcmp(command, "orphan")) {
		serve_orphan();
	} else if (!strcmp(command, "exec")) {
		execl(argv[0], argv[0], "again", NULL);
		err(1, "%s", argv[0]);
	} else if (!strcmp(command, "close-all")) {
		for (int fd = 3; fd < 1024; fd++)
			close(fd);
		printf("ok\n");
	} else {
		serve_call(command);
	}
}

int main(int argc, char **argv)
{
	char line[4096];

	sem_init(&done, 0, 0);
	(void)setvbuf(stdout, NULL, _IOLBF, 0);
	if (argc > 1)
		printf("ok\n");
	while (fgets(line, sizeof(line), stdin))
		serve(strtok(line, " \n"), argv);
	return 0;
}
