/* Another tool's library: it replaces dlsym, so as to put its own hook before the driver's. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

typedef void *look_up(void *library, const char *name);
typedef int allocate(void *out, size_t size);

static void *next_dlsym(void *library, const char *name)
{
	return ((look_up *)dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5"))(library, name);
}

static int hook(void *out, size_t size)
{
	(void)fputs("preloaded\n", stderr);
	return ((allocate *)next_dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemAlloc_v2"))(out,
	                                                                                   size);
}

void *dlsym(void *handle, const char *name)
{
	return strcmp(name, "cuMemAlloc_v2") == 0 ? (void *)hook : next_dlsym(handle, name);
}
