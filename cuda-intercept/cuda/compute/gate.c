#include "cuda/compute/gate.h"

#include "common/share.h"
#include "cuda/compute/progress.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXPIRY (500 * MILLISECOND)

/* One more than the beat at which each gate was last found standing still. */
static uint64_t expired_at[PAGE_MAX_GPUS];

/* The launches that this process has made since each gate closed. */
static uint32_t passed[PAGE_MAX_GPUS];

static const struct gate *gate_of(unsigned gpu)
{
	return &share.limits->gpus[gpu].gate;
}

bool gate_is_closed(unsigned gpu)
{
	const struct gate *gate = gate_of(gpu);

	return LOAD(gate->closed) && LOAD(gate->beat) + UINT64_C(1) != LOAD(expired_at[gpu]) &&
	       LOAD(passed[gpu]) >= LOAD(share.limits->gpus[gpu].passes);
}

void gate_count_launch(unsigned gpu)
{
	if (LOAD(share.limits->gpus[gpu].passes))
		ADD(passed[gpu], 1);
	else if (LOAD(passed[gpu]))
		STORE(passed[gpu], 0);
}

void gate_wait(unsigned gpu)
{
	const struct gate *gate = gate_of(gpu);
	uint32_t beat = LOAD(gate->beat);
	int64_t heard = now();

	progress_wait(gpu, +1);
	while (gate_is_closed(gpu)) {
		syscall(SYS_futex, &gate->closed, FUTEX_WAIT, 1,
		        &(struct timespec){.tv_nsec = 10 * MILLISECOND});
		progress_wait(gpu, 0);
		if (LOAD(passed[gpu]) > LOAD(share.limits->gpus[gpu].passes))
			STORE(passed[gpu], 0); /* they were of an earlier closing */
		if (LOAD(gate->beat) != beat) {
			beat = LOAD(gate->beat);
			heard = now();
		} else if (now() - heard > EXPIRY) {
			STORE(expired_at[gpu], beat + UINT64_C(1));
		}
	}
	progress_wait(gpu, -1);
}
