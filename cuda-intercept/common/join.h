/*
 * The libraries that `setup host` puts in the loader's cache have no share's folder. They ask the
 * daemon.
 *
 * A process connects, writes the UUIDs of the GPUs that CUDA shows it, and shuts its side down.
 * With no UUID it only asks whether it is in a share already. The answer's first letter is one of
 * those below. Installed libraries outlive the daemon's upgrades, so this never changes.
 */
#ifndef GPU_SHARED_JOIN_H
#define GPU_SHARED_JOIN_H

#include "common/base.h"

enum answer {
	JOINED = 'S',   /* then the share's folder, with a descriptor for each page */
	NO_SHARE = 'N', /* it is to have the bare driver */
	NOT_YET = 'W',  /* the daemon is starting or stopping */
	REFUSED = 'R',  /* then the reason */
};

/*
 * Asks, and maps the pages if there are any. It waits so long for a daemon that is restarting.
 * Where it gives REFUSED, it has said why.
 */
enum answer join(const uint8_t (*uuids)[16], unsigned count, int64_t patience);

bool is_under_exec(void);

#endif
