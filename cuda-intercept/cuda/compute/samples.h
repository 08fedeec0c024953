/*
 * A program that launches more slowly than its kernels run, as a loop in Python does, leaves gaps
 * that a batch's timestamps cannot tell from work. So single launches are timed, picked at
 * random, and each stands for all those since the last. That is right on average, whatever the
 * mix of kernels.
 */
#ifndef GPU_SHARED_SAMPLES_H
#define GPU_SHARED_SAMPLES_H

#include "cuda/driver/driver.h"

/* A light batch that takes this much longer than was expected is heavy after all. */
#define OVERDUE (4 * MILLISECOND)

struct samples {
	CUevent
	    events[3]; /* two before the launch, which tell what an event costs, and one after */
	enum { NO_SAMPLE, LAUNCHING, QUEUED } state;
	unsigned launches, next;       /* since the last sample, and how many there are to be */
	unsigned weight;               /* the launches that the queued one stands for */
	bool caught_up, was_caught_up; /* the GPU ran out of work within it, and within the last */
	int64_t each;                  /* what a launch has lately taken, or 0 if unknown */
	int64_t unpaid; /* work that the samples have shown, and that no batch has reported yet */
};

/* These bracket a launch. Only the first may be left out. */
void samples_before_launch(struct samples *samples, CUstream stream);
void samples_after_launch(struct samples *samples, CUstream stream);

/* Gives the work in a finished batch that took `span` with its gaps. Capture must be relaxed. */
int64_t samples_work_in(struct samples *samples, int64_t span);

#endif
