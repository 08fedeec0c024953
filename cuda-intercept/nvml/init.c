#include "nvml/nvml.h"

static nvmlReturn_t missing(void)
{
	return NVML_ERROR_FUNCTION_NOT_FOUND;
}

#define BIND_HOOKED(name, ...) {#name, &driver.name, (function)(name)},
#define BIND_CALLED(name, ...) {#name, &driver.name, NULL},
__attribute__((constructor)) static void bind_driver(void)
{
	static const struct binding bindings[] = {HOOKED(BIND_HOOKED) CALLED(BIND_CALLED)};

	loader_bind("libnvidia-ml", bindings, COUNT_OF(bindings), (function)missing);
}
