/*
 * The libcuda.so.1 and libnvidia-ml.so.1 that `gpu-shared exec` puts on
 * LD_LIBRARY_PATH behind the share's folder. The loader reaches them only when
 * that folder is gone, and would otherwise go on to the driver, which has no cap.
 */
#include "common/loader.h"
#include "common/say.h"

enum { CUDA_ERROR_NOT_PERMITTED = 800, NVML_ERROR_NO_PERMISSION = 4 };

static const char reason[] = "the folder of this process's share is gone";

static int refuse(int code)
{
	SAY_ONCE("%s. No GPU can be used without its cap; start `gpu-shared exec` again.", reason);
	return code;
}

/* The build makes every other function of the driver a name for one of these two. */
EXPORT int cuInit(void)
{
	return refuse(CUDA_ERROR_NOT_PERMITTED);
}

EXPORT int nvmlInit_v2(void)
{
	return refuse(NVML_ERROR_NO_PERMISSION);
}

/* Programs print what these give without checking it. */
EXPORT int cuGetErrorName(__attribute__((unused)) int code, const char **name)
{
	*name = "CUDA_ERROR_NOT_PERMITTED";
	return 0;
}

EXPORT int cuGetErrorString(__attribute__((unused)) int code, const char **text)
{
	*text = reason;
	return 0;
}

EXPORT const char *nvmlErrorString(void)
{
	return reason;
}
