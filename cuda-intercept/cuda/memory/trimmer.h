/* A borrower's pools give back what they hold idle when the limiter asks, even while the program
 * sleeps. */
#ifndef GPU_SHARED_TRIMMER_H
#define GPU_SHARED_TRIMMER_H

#include <stdbool.h>

/* Must follow each growth of a pool. It starts the GPU's thread, if the tenant may borrow. */
void trimmer_start(unsigned gpu);

/* Keeps the threads from calling the driver, or lets them again. */
void trimmer_pause(bool paused);

#endif
