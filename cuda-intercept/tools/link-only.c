/*
 * link-only LIBRARY, a step of the build: gives the value 0 to every function
 * that the library exports with no code.
 *
 * `cc -lcuda` must find all the driver's names in our library, and Triton links
 * that way at run time. The loader must find only our hooks there. The linker
 * takes a symbol whose value is 0, and glibc's loader passes over it.
 */
#include <elf.h>
#include <err.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

static void zero_empty_functions(Elf64_Sym *symbols, size_t count)
{
	for (Elf64_Sym *symbol = symbols; symbol < symbols + count; symbol++)
		if (ELF64_ST_TYPE(symbol->st_info) == STT_FUNC && symbol->st_size == 0)
			symbol->st_value = 0;
}

int main(int argc, char **argv)
{
	if (argc != 2)
		errx(2, "usage: link-only LIBRARY");

	int fd = open(argv[1], O_RDWR);

	if (fd < 0)
		err(1, "%s", argv[1]);

	char *file = mmap(NULL, lseek(fd, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

	if (file == MAP_FAILED)
		err(1, "%s", argv[1]);

	const Elf64_Ehdr *header = (const Elf64_Ehdr *)file;
	const Elf64_Shdr *sections = (const Elf64_Shdr *)(file + header->e_shoff);

	for (const Elf64_Shdr *section = sections; section < sections + header->e_shnum; section++)
		if (section->sh_type == SHT_DYNSYM)
			zero_empty_functions((Elf64_Sym *)(file + section->sh_offset),
			                     section->sh_size / sizeof(Elf64_Sym));
	return 0;
}
