/* Every route by which a program starts work on a GPU. */
#ifndef GPU_SHARED_LAUNCH_H
#define GPU_SHARED_LAUNCH_H

#include "cuda/driver.h"

/*
 * Where each hook jumps. That is the driver, until a launch needs more: then its
 * route is pointed, with STORE, at a function that goes on to the driver.
 */
struct launch_routes {
	LAUNCHES(LAUNCH_FIELD)
};

extern struct launch_routes launch_routes;

/* Points every route at the driver. */
void launch_connect(void);

#endif
