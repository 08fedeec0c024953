/*
 * Included ahead of every file. glibc 2.34 moved these functions into libc under
 * new versions; asking for the first ones keeps the libraries loadable on 2.17.
 */
#ifndef GPU_SHARED_GLIBC_H
#define GPU_SHARED_GLIBC_H

#ifdef __x86_64__
#define FIRST_VERSION(name, on_x86) __asm__(".symver " #name "," #name "@GLIBC_" on_x86)
#else
#define FIRST_VERSION(name, on_x86) __asm__(".symver " #name "," #name "@GLIBC_2.17")
#endif

FIRST_VERSION(dladdr1, "2.3.3");
FIRST_VERSION(dlerror, "2.2.5");
FIRST_VERSION(dlinfo, "2.3.3");
FIRST_VERSION(dlopen, "2.2.5");
FIRST_VERSION(dlsym, "2.2.5");
FIRST_VERSION(pthread_mutex_trylock, "2.2.5");
FIRST_VERSION(pthread_once, "2.2.5");

#endif
