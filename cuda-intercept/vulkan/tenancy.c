#include "vulkan/tenancy.h"

#include "common/say.h"

#include <dirent.h>
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* `setup host --desktop` makes it. internal/layout has it too. */
#define DESKTOP_HAS_SHARES "/etc/gpu-shared/host/desktop"

const struct accounts *accounts;

static void path_beside_us(char path[PATH_MAX], const char *name)
{
	Dl_info self = {.dli_fname = ""};

	dladdr1(path_beside_us, &self, &(void *){NULL}, RTLD_DL_LINKMAP);
	(void)snprintf(path, PATH_MAX, "%s", self.dli_fname);

	char *slash = strrchr(path, '/');

	if (slash)
		(void)snprintf(slash + 1, PATH_MAX - (size_t)(slash + 1 - path), "%s", name);
}

static const struct accounts *accounts_in(const char *library)
{
	void *handle = dlopen(library, RTLD_LAZY);

	return handle ? dlsym(handle, ACCOUNTS_NAME) : NULL;
}

/* The name comes first, since that gives the library that the program's CUDA calls reach. */
static void load_accounts(void)
{
	char path[PATH_MAX];

	path_beside_us(path, "libcuda.so.1");
	accounts = accounts_in("libcuda.so.1") ?: accounts_in(path);
	if (!accounts)
		say("Vulkan needs %s, which does not load. Check the driver with `gpu-shared "
		    "doctor`.",
		    path);
	dlerror();
}

/* A compositor has opened a display's device before it starts to render. */
static bool drives_a_display(void)
{
	static const char display[] = "/dev/dri/card";
	DIR *descriptors = opendir("/proc/self/fd");
	char target[sizeof(display) - 1];
	bool found = false;

	if (!descriptors)
		return false;
	for (const struct dirent *each; !found && (each = readdir(descriptors));)
		found = readlinkat(dirfd(descriptors), each->d_name, target, sizeof(target)) ==
		            sizeof(target) &&
		        memcmp(target, display, sizeof(target)) == 0;
	closedir(descriptors);
	return found;
}

/* Toolkits draw every window with Vulkan, and no quota or time limit may take a terminal away. */
static bool is_of_desktop(bool presents)
{
	return (presents && (getenv("DISPLAY") || getenv("WAYLAND_DISPLAY"))) || drives_a_display();
}

enum answer tenancy_join(const uint8_t (*uuids)[16], unsigned count, bool presents)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	char limits[PATH_MAX];

	pthread_once(&once, load_accounts);
	if (!accounts) {
		path_beside_us(limits, "limits");
		return access(limits, F_OK) == 0 ? REFUSED : NO_SHARE;
	}
	if (is_of_desktop(presents) && access(DESKTOP_HAS_SHARES, F_OK) != 0)
		count = 0;
	return accounts->join(uuids, count);
}
