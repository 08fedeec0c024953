/*
 * runtime REAL-DRIVER NAME...: starts the CUDA runtime that it is linked with, and prints
 * the result. Then, for each NAME, prints how often the runtime's data holds the address
 * that libcuda.so.1 exports, and how often that of the real driver.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

int cudaGetDeviceCount(int *count);

struct search {
	const void *wanted;
	int found;
};

static int search_runtime(struct dl_phdr_info *object, size_t size, void *data)
{
	struct search *search = data;

	(void)size;
	if (*object->dlpi_name && !strstr(object->dlpi_name, "libcudart"))
		return 0;
	for (int i = 0; i < object->dlpi_phnum; i++) {
		const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
		const void **words = (const void **)((object->dlpi_addr + segment->p_vaddr) & ~7UL);

		if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_W))
			continue;
		for (size_t at = 0; at < segment->p_memsz / sizeof(*words); at++)
			search->found += words[at] == search->wanted;
	}
	return 0;
}

static int count(const char *library, const char *name)
{
	struct search search = {dlsym(dlopen(library, RTLD_NOW), name), 0};

	if (!search.wanted)
		errx(1, "%s", dlerror());
	dl_iterate_phdr(search_runtime, &search);
	return search.found;
}

int main(int argc, char **argv)
{
	int devices;

	/* The runtime lets go of a driver that has no device, whose addresses must stay good. */
	if (!dlopen("libcuda.so.1", RTLD_NOW))
		errx(1, "%s", dlerror());
	printf("%d\n", cudaGetDeviceCount(&devices));
	for (int i = 2; i < argc; i++)
		printf("%d %d\n", count("libcuda.so.1", argv[i]), count(argv[1], argv[i]));
	return 0;
}
