/*
 * Our libnvidia-ml.so.1: it shows each of the share's GPUs with the share's own memory,
 * processes and utilisation.
 *
 * The real NVML calls its own public functions, and so these hooks. They may
 * nest, because showing a share's report as the share again changes nothing.
 */
#ifndef GPU_SHARED_NVML_H
#define GPU_SHARED_NVML_H

#include "common/loader.h"
#include "nvml/calls.h"
#include "nvml/types.h"
#include "page.h"

#define DECLARE(name, ...) EXPORT nvmlReturn_t name(__VA_ARGS__);
HOOKED(DECLARE)

#define FIELD(name, ...) nvmlReturn_t (*(name))(__VA_ARGS__);
struct driver {
	HOOKED(FIELD) CALLED(FIELD)
};

extern struct driver driver;

/* Under `gpu-shared exec` NVML lists the other cards too, with their own memory and load. */
#define OUTSIDE PAGE_MAX_GPUS

/* A card that cannot be told from the others gives an error, and never its own figures. */
nvmlReturn_t find_gpu(nvmlDevice_t device, unsigned *gpu);

/*
 * The most that a list of the share's processes may add up to. Monitors read the total and then
 * the list, and abort on a process that is larger, so a borrower's growth in between shows late.
 */
uint64_t memory_for_processes(unsigned gpu);

/* This is share_open, but a process on the host first asks whether it is under an exec. */
bool open_share(void);

#endif
