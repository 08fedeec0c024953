#include "cuda/driver/driver.h"

/* cuda/init.c fills these in when the library is loaded. */
struct driver driver;
struct launch_routes launch_routes;

CUresult driver_missing(void)
{
	return CUDA_ERROR_NOT_SUPPORTED;
}
