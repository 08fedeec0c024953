/* The process's tie to the node. */
#include <fcntl.h>
#include <unistd.h>

#include "driver.h"

pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;
bool driver_ready;
uint64_t process_serial;

static int connection = -1;
static bool forked;

/* As with a real driver, CUDA is dead in the child. It must not keep its parent alive either. */
static void after_fork(void)
{
	forked = true;
	driver_ready = false;
	close(connection);
	connection = -1;
}

enum refusal device_ask(const struct device *device, struct message *message, int *fds)
{
	message->card = device ? (uint32_t)(device->card - node->cards) : 0;
	return link_ask(connection, message, fds);
}

CUresult process_enrol(void)
{
	struct message message = {.verb = ASK_ENROL};

	if (process_serial)
		return CUDA_SUCCESS;
	REQUIRE(link_open() && link_may_use_driver(), NO_DEVICE);
	connection = link_dial();
	if (device_ask(NULL, &message, NULL) != GRANTED) {
		close(connection);
		return CUDA_ERROR_OPERATING_SYSTEM;
	}
	process_serial = message.words[0];

	/* Whoever tests this lock is told our pid, as it is in their own namespace. */
	struct flock name = {.l_type = F_WRLCK, .l_start = (off_t)process_serial, .l_len = 1};

	fcntl(node_fd, F_SETLK, &name);
	pthread_atfork(NULL, NULL, after_fork);
	return CUDA_SUCCESS;
}

static CUresult start(void)
{
	REQUIRE(link_open() && link_may_use_driver(), NO_DEVICE);
	devices_find();
	REQUIRE(device_count, NO_DEVICE);
	TRY(process_enrol());
	STORE(driver_ready, true);
	return CUDA_SUCCESS;
}

API cuInit(unsigned flags)
{
	REQUIRE(!flags, INVALID_VALUE);
	REQUIRE(!forked, NOT_INITIALIZED);
	pthread_mutex_lock(&driver_lock);

	CUresult result = driver_ready ? CUDA_SUCCESS : start();

	pthread_mutex_unlock(&driver_lock);
	return result;
}

API cuDriverGetVersion(int *version)
{
	REQUIRE(version, INVALID_VALUE);
	*version = CUDA_VERSION;
	return CUDA_SUCCESS;
}

/* The tables are NVIDIA's secret, and the simulator does not pretend to have them. */
API cuGetExportTable(const void **table, const void *id UNUSED)
{
	REQUIRE(table, INVALID_VALUE);
	*table = NULL;
	return CUDA_ERROR_NOT_SUPPORTED;
}

#define AS_ROW(name, code, text) {CUDA_ERROR_##name, {"CUDA_ERROR_" #name, text}},

static CUresult describe(CUresult error, int column, const char **out)
{
	static const struct {
		CUresult code;
		const char *words[2];
	} errors[] = {{CUDA_SUCCESS, {"CUDA_SUCCESS", "no error"}}, CUDA_ERRORS(AS_ROW)};

	REQUIRE(out, INVALID_VALUE);
	*out = NULL;
	for (size_t i = 0; i < COUNT(errors); i++)
		if (errors[i].code == error)
			*out = errors[i].words[column];
	return *out ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

SAME_AS(describe, cuGetErrorName, (error, 0, out), CUresult error, const char **out)
SAME_AS(describe, cuGetErrorString, (error, 1, out), CUresult error, const char **out)
