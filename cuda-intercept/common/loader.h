/*
 * Standing in for a library of the driver.
 *
 * We bear its soname and name the real one as a dependency, by its path in the
 * share's folder or as build.mk says. So the dynamic loader sends it every name that we do not
 * define.
 */
#ifndef GPU_SHARED_LOADER_H
#define GPU_SHARED_LOADER_H

#include "common/base.h"

#include <limits.h>

#define EXPORT __attribute__((visibility("default")))

typedef void (*function)(void);

/* A function of the real library. */
struct binding {
	const char *name;
	void *real;    /* where its address is to be kept */
	function hook; /* what we export under its name, if anything */
};

/* Gives the path of a file in the share's folder. */
void loader_path(char path[PATH_MAX], const char *name);

/*
 * Finds each function in the real library, whose name is `stem` and ".so". One that it lacks is
 * bound to `missing`, and we stop exporting its hook: programs probe for names to learn what a
 * driver can do.
 */
void loader_bind(const char *stem, const struct binding *bindings, size_t count, function missing);

#endif
