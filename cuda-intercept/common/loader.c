#include "common/loader.h"

#include "common/say.h"

#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef __x86_64__
#define FIRST_GLIBC "GLIBC_2.2.5"
#else
#define FIRST_GLIBC "GLIBC_2.17"
#endif

void loader_path(char path[PATH_MAX], const char *name)
{
	char folder[PATH_MAX] = SHARE_FOLDER;
	Dl_info info;
	void *self;

	/* The loader's origin is where it found us, with no link followed. */
	if (strcmp(folder, "$ORIGIN") == 0 && dladdr1(loader_path, &info, &self, RTLD_DL_LINKMAP))
		dlinfo(self, RTLD_DI_ORIGIN, folder);
	if (snprintf(path, PATH_MAX, "%s/%s", folder, name) >= PATH_MAX)
		path[0] = '\0';
}

/*
 * The loader passes over a symbol whose value is 0. The symbol table lies in a
 * read-only segment that holds no code (-z separate-code).
 */
static void withdraw(function hook)
{
	size_t page_size = (size_t)getpagesize();
	ElfW(Sym) *symbol = NULL;
	Dl_info info;

	if (!dladdr1(hook, &info, (void **)&symbol, RTLD_DL_SYMENT) || !symbol)
		return;

	char *page = (char *)&symbol->st_value - (uintptr_t)&symbol->st_value % page_size;

	if (mprotect(page, page_size, PROT_READ | PROT_WRITE) != 0)
		return;
	symbol->st_value = 0;
	mprotect(page, page_size, PROT_READ);
}

typedef void *look_up(void *library, const char *name);

/*
 * A preloaded library, such as HAMi's, may replace dlsym and answer with its own hooks.
 * Those call ours, so we must ask the C library's dlsym, which its first version names.
 */
static look_up *own_dlsym(void)
{
	void *libdl = dlopen("libdl.so.2", RTLD_LAZY | RTLD_NOLOAD);
	look_up *found = libdl ? (look_up *)dlvsym(libdl, "dlsym", FIRST_GLIBC) : NULL;

	return found ? found : dlsym;
}

void loader_bind(const char *stem, const struct binding *bindings, size_t count, function missing)
{
	char path[PATH_MAX];
	char name[NAME_MAX];

	(void)snprintf(name, sizeof(name), DRIVER_FILE, stem);
	if (*SHARE_FOLDER)
		loader_path(path, name);
	else
		memcpy(path, name, sizeof(name));

	void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
	look_up *find = own_dlsym();

	for (const struct binding *binding = bindings; binding < bindings + count; binding++) {
		function real = library ? (function)find(library, binding->name) : NULL;

		if (!library || (real && real == binding->hook)) {
			SAY_ONCE("%s is not NVIDIA's library, so no GPU can be used. "
			         "Check the driver with `gpu-shared doctor`.",
			         path);
			library = NULL;
			real = missing;
		} else if (!real) {
			if (binding->hook)
				withdraw(binding->hook);
			real = missing;
		}
		memcpy(binding->real, &real, sizeof(real));
	}
	dlerror();
}
