#include "cuda/pace_gate.h"

#include "common/share.h"
#include "cuda/pace_pulse.h"
#include "pace_page.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXPIRY (500 * MILLISECOND)

/* One more than the beat at which each gate was last found standing still. */
static uint64_t expired_at[PAGE_MAX_GPUS];

static const struct gate *gate_of(unsigned gpu)
{
	return (const struct gate *)((const char *)&share.limits->gpus[gpu] + PAGE_GATE_AT);
}

bool gate_is_closed(unsigned gpu)
{
	const struct gate *gate = gate_of(gpu);

	return LOAD(gate->closed) && LOAD(gate->beat) + UINT64_C(1) != LOAD(expired_at[gpu]);
}

void gate_wait(unsigned gpu)
{
	const struct gate *gate = gate_of(gpu);
	uint32_t beat = LOAD(gate->beat);
	int64_t heard = now();

	pulse_wait(gpu, +1);
	while (gate_is_closed(gpu)) {
		syscall(SYS_futex, &gate->closed, FUTEX_WAIT, 1,
		        &(struct timespec){.tv_nsec = 10 * MILLISECOND});
		pulse_wait(gpu, 0);
		if (LOAD(gate->beat) != beat) {
			beat = LOAD(gate->beat);
			heard = now();
		} else if (now() - heard > EXPIRY) {
			STORE(expired_at[gpu], beat + UINT64_C(1));
		}
	}
	pulse_wait(gpu, -1);
}
