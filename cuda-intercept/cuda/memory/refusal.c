#include "cuda/memory/refusal.h"

#include "common/lock.h"
#include "common/say.h"
#include "common/share.h"
#include "common/usage.h"
#include "cuda/driver/devices.h"
#include "cuda/memory/account.h"

#include <inttypes.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

/* Programs retry in loops, and a notebook may meet a second error hours after the first. */
#define QUIET_TIME (60000 * MILLISECOND)

/* The most tries that an allocator makes before it gives up. CuPy makes this many. */
#define TRIES 3

const char an_allocation[] = "an allocation";

#define MI "%" PRIu64 "Mi"

/* Programs are known by a part of the path of a library. The first row that fits counts. */
static const struct program {
	const char *library;
	bool retries;
	const char *advice; /* NULL for the fraction of the total that fits */
} programs[] = {
    {"/vllm/", true, NULL},
    {"/libc10_cuda.so", true, "Use smaller batches, or ask for more memory."},
    {"/cupy/", true, "Free some arrays, or ask for more memory."},
    {"/libggml", false,
     "Put fewer layers on the GPU, shorten the context, or ask for more memory."},
    {"", false, NULL},
};

struct line {
	char text[512];
};

static struct {
	struct lock lock; /* guards the rest */
	unsigned tries;   /* refusals in a row that have not been told */
	struct line line;
	int64_t quiet_until;
} held;

ZERO_AFTER_FORK(held)

static int note_library(struct dl_phdr_info *library, size_t size __attribute__((unused)),
                        void *found)
{
	const struct program **best = found;

	for (const struct program *row = programs; row < *best; row++)
		if (strstr(library->dlpi_name, row->library))
			*best = row;
	return 0;
}

static const struct program *find_program(void)
{
	const struct program *best = &programs[COUNT_OF(programs) - 1];

	dl_iterate_phdr(note_library, &best);
	return best;
}

void refusal_forget_held(void)
{
	if (__builtin_expect(LOAD(held.tries) != 0, 0))
		STORE(held.tries, 0);
}

__attribute__((destructor)) void refusal_say_held(void)
{
	if (!LOAD(held.tries))
		return;
	lock(&held.lock);
	struct line line = held.line;
	bool due =
	    __atomic_exchange_n(&held.tries, 0, __ATOMIC_SEQ_CST) && now() >= held.quiet_until;

	if (due)
		held.quiet_until = now() + QUIET_TIME;
	unlock(&held.lock);
	if (due)
		say("out of memory: %s", line.text);
}

static CUresult tell(const struct line *line, bool may_be_retried)
{
	ADD(share.usage->refusals, 1);
	lock(&held.lock);
	held.line = *line;
	unlock(&held.lock);
	if (ADD(held.tries, 1) + 1 >= TRIES || !may_be_retried)
		refusal_say_held();
	return CUDA_ERROR_OUT_OF_MEMORY;
}

static uint64_t mib(uint64_t bytes)
{
	return round_up(bytes, MIB) / MIB;
}

/* In hundredths of the cap: what this process could have if it freed all that it has allocated. */
static unsigned fraction_that_fits(unsigned gpu)
{
	const struct usage_account *own =
	    account_open() ? account_of(gpu) : &(struct usage_account){0};
	uint64_t allocated = LOAD(own->reserved) - LOAD(own->released) + LOAD(own->managed);
	uint64_t room = minus(share_ceiling(gpu), minus(usage_total(gpu), allocated));

	return (unsigned)least(room / (share_cap(gpu) / 100 + 1), 99);
}

#define APPEND(line, ...)                                                                          \
	(void)snprintf((line).text + strlen((line).text), sizeof(line) - strlen((line).text),      \
	               __VA_ARGS__)

CUresult refuse(unsigned gpu, uint64_t bytes, const char *what)
{
	const struct program *program = find_program();
	bool borrows = share_most(gpu) > share_cap(gpu);
	struct line line = {""};

	APPEND(line, "%s of " MI " does not fit share %.15s", what, mib(bytes),
	       share.limits->share_id);
	if (device_of(gpu) >= 0)
		APPEND(line, " on CUDA device %d", device_of(gpu));
	APPEND(line, ". ");
	if (share_is_auto())
		APPEND(line,
		       "It uses " MI " and can book about " MI
		       " more. The rest is booked by others, kept for the queue, or past its limit "
		       "or its user's quota; `gpu-shared status` shows which. ",
		       mib(usage_total(gpu)), mib(minus(share_bookable(gpu), usage_total(gpu))));
	else if (borrows)
		APPEND(line,
		       "It uses " MI " and is guaranteed " MI ". It may borrow up to " MI
		       ", but only what nobody else uses. ",
		       mib(usage_total(gpu)), mib(share_cap(gpu)), mib(share_most(gpu)));
	else
		APPEND(line,
		       "Its cap is " MI ", of which " MI " is in use and " MI
		       " is kept back for the driver. ",
		       mib(share_cap(gpu)), mib(usage_total(gpu)),
		       mib(share_cap(gpu) - share_ceiling(gpu)));
	/* No smaller batch makes room for a context, and no allocator tries again for one. */
	bool allocates = what == an_allocation;

	APPEND(line, "%s",
	       allocates && program->advice ? program->advice
	                                    : "Free some, or ask for more memory.");
	if (allocates && !program->advice && !borrows)
		APPEND(line,
		       " If the program takes a fraction of the total, as vLLM and JAX do, at most "
		       "0.%02u fits.",
		       fraction_that_fits(gpu));
	return tell(&line, allocates && program->retries);
}

CUresult refuse_past_total(unsigned gpu, uint64_t total)
{
	struct line line = {""};

	APPEND(line,
	       "this process was told that CUDA device %d has " MI ", before share %.15s grew. "
	       "It can use the new room, but must be started again to make one buffer larger than "
	       "that.",
	       device_of(gpu), mib(total), share.limits->share_id);
	return tell(&line, find_program()->retries);
}
