/*
 * The words of the two pages that pace a tenant. They lie over spare room in
 * page.h, whose rules hold for them: zero means unpaced, and nothing ever moves.
 * limiter/internal/pages mirrors this file, and a test compares the two.
 *
 * No word is a point in time, since a tenant may have a clock of its own.
 */
#ifndef GPU_SHARED_PACE_PAGE_H
#define GPU_SHARED_PACE_PAGE_H

#include "page.h"

#include <stddef.h>

/* In limits_page: a 32-bit word with a bit for each GPU on which the tenant is paced. */
#define PAGE_PACED_AT offsetof(struct limits_page, spare)

/* In limits_gpu. */
#define PAGE_GATE_AT (offsetof(struct limits_gpu, spare) + 8 * sizeof(uint64_t))
struct gate {
	uint32_t closed; /* a futex, which the limiter wakes when it stores 0 */
	uint32_t beat;   /* changes at least every 20 ms; a gate that stops beating is open */
};

/* In usage_account. No word is reset when the slot gets a new owner. */
#define PAGE_PULSE_AT (offsetof(struct usage_account, spare) + 8 * sizeof(uint64_t))
struct pulse {
	/* Nanoseconds from the start to the end of finished work, other contexts' turns included.
	 */
	uint64_t busy;
	uint16_t state;
	uint16_t starts; /* counts the times that it has queued work when it had none */
	uint32_t beat;   /* changes at least every 10 ms while state is not 0 */
};

#define PULSE_RUNNING 1 /* it has work on the GPU, or had a moment ago */
#define PULSE_WAITING 2 /* a launch waits at the gate */
#define PULSE_STUCK 4   /* its work is so late that it may be waiting for a launch */

_Static_assert(PAGE_GATE_AT == 120 && PAGE_PULSE_AT == 112, "the layout is fixed");

#endif
