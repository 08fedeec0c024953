/*
 * Included before every source file of the libraries. It binds the functions that later moved into
 * libc to their first versions, so that the libraries load on glibc 2.17.
 */
#ifdef __x86_64__
#define FIRST_VERSION(name) __asm__(".symver " #name "," #name "@GLIBC_2.2.5")
#else
#define FIRST_VERSION(name) __asm__(".symver " #name "," #name "@GLIBC_2.17")
#endif

FIRST_VERSION(dladdr);
FIRST_VERSION(pthread_create);
FIRST_VERSION(pthread_detach);
