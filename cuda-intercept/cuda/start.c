#include "cuda/start.h"

#include "common/say.h"
#include "common/share.h"
#include "cuda/driver/driver.h"
#include "cuda/driver/visible.h"

#include <stdlib.h>

#define RESTART_TIME (3000 * MILLISECOND)

/* The usual cause is a script that names a GPU by its number on the host. */
static void explain_no_device(void)
{
	const char *list = getenv("CUDA_VISIBLE_DEVICES");
	char shown[64] = "";

	/* An empty list and -1 hide every GPU on purpose. */
	if (!list || !*list || *list == '-')
		return;
	for (size_t i = 0; list[i] && i < sizeof(shown) - 1; i++)
		shown[i] = (char)(list[i] >= ' ' && list[i] <= '~' ? list[i] : '?');
	SAY_ONCE("CUDA finds no GPU with CUDA_VISIBLE_DEVICES=\"%s\", though share %.15s has %u. "
	         "A container numbers its GPUs from 0, whatever their numbers on the host. "
	         "Leave the variable as it was when the container or `gpu-shared exec` started.",
	         shown, share.limits->share_id, share.gpu_count);
}

static CUresult start_in_share(unsigned flags)
{
	CUresult result = visible_init(flags);

	if (result == CUDA_ERROR_NO_DEVICE && !share.is_bare)
		explain_no_device();
	return result;
}

/* A program that no exec covers gets a share of the GPUs that CUDA then shows it. */
static CUresult start_and_join(unsigned flags)
{
	uint8_t uuids[PAGE_MAX_GPUS][16];
	unsigned count = 0;
	CUdevice device;
	enum answer answer = join(NULL, 0, is_under_exec() ? RESTART_TIME : 0);

	if (answer != NO_SHARE)
		return answer == JOINED ? start_in_share(flags) : CUDA_ERROR_NOT_PERMITTED;

	CUresult result = driver.cuInit(flags);

	if (result != CUDA_SUCCESS)
		return result;
	while (count < PAGE_MAX_GPUS && driver.cuDeviceGet(&device, (int)count) == CUDA_SUCCESS &&
	       driver.cuDeviceGetUuid((CUuuid *)uuids[count], device) == CUDA_SUCCESS)
		count++;
	answer = join(uuids, count, RESTART_TIME);
	if (answer == JOINED || (answer == NO_SHARE && share_make_bare(uuids, count)))
		return CUDA_SUCCESS;
	return CUDA_ERROR_NOT_PERMITTED;
}

static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;

ZERO_AFTER_FORK(starting)

CUresult cuInit(unsigned flags)
{
	CUresult result = CUDA_ERROR_NOT_PERMITTED;

	pthread_mutex_lock(&starting);
	if (share_open())
		result = start_in_share(flags);
	else if (JOINS)
		result = start_and_join(flags);
	pthread_mutex_unlock(&starting);
	return result;
}

enum answer start_without_cuda(const uint8_t (*uuids)[16], unsigned count)
{
	enum answer answer = REFUSED;

	pthread_mutex_lock(&starting);
	if (share_open())
		answer = share.is_bare ? NO_SHARE : JOINED;
	else if (JOINS && (count || is_under_exec()))
		answer = join(uuids, count, RESTART_TIME);
	else if (JOINS)
		answer = join(NULL, 0, 0) == JOINED ? JOINED : NO_SHARE;
	pthread_mutex_unlock(&starting);
	return answer;
}
