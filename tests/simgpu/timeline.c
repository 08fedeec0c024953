#include "timeline.h"

#include <stddef.h>
#include <string.h>
#include <time.h>

enum { SNAPSHOT_BITS = 16, NOBODY = MAX_MEMBERS };

/* A draft that is being run forward. */
struct run {
	struct state *state;
	struct snapshot *draft;
	uint64_t *engine; /* NULL in a prediction, which must leave no trace */
	uint64_t base;    /* the engine's word when the draft was copied */
};

uint64_t timeline_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static uint64_t least(uint64_t a, uint64_t b)
{
	return a < b ? a : b;
}

static void copy(struct snapshot *to, const struct snapshot *from)
{
	size_t count = least(LOAD(from->count), MAX_MEMBERS);

	memcpy(to, from, offsetof(struct snapshot, members) + count * sizeof(struct member));
}

/* Whether all that was read so far still stands: a queue's slot is reused only after a change. */
static bool fresh(const struct run *run)
{
	__atomic_thread_fence(__ATOMIC_ACQUIRE);
	return !run->engine || LOAD(*run->engine) == run->base;
}

static struct op *head_op(const struct run *run, const struct member *member)
{
	struct lane *lane = &run->state->lanes[member->lane];

	return member->head < LOAD(lane->tail) ? &lane->ops[member->head % QUEUE_DEPTH] : NULL;
}

static uint64_t ready_at(const struct run *run, uint32_t index)
{
	struct op *op = head_op(run, &run->draft->members[index]);

	return op ? LOAD(op->ready) : NEVER;
}

/* Gives the turn to the next context that has work, or else idles until one has. */
static bool pass_turn(const struct run *run, uint64_t until)
{
	struct snapshot *draft = run->draft;
	uint64_t soonest = NEVER;

	for (uint32_t i = 1; i <= draft->count; i++) {
		uint32_t next = (draft->current + i) % draft->count;
		uint64_t ready = ready_at(run, next);

		if (ready <= draft->time) {
			if (next != draft->current)
				draft->switch_left = LOAD(run->state->knobs.switch_ns);
			draft->current = next;
			draft->turn_left = LOAD(run->state->knobs.turn_ns);
			return true;
		}
		soonest = least(soonest, ready);
	}
	draft->time = least(soonest, until);
	draft->turn_left = 0;
	return soonest <= until;
}

static bool has_met(const struct run *run, const struct op *op)
{
	uint32_t *mine = &run->state->flags[op->mine % MAX_FLAGS];
	uint32_t *theirs = &run->state->flags[op->theirs % MAX_FLAGS];
	uint32_t step = op->step, seen = LOAD(*mine);

	while (run->engine && seen < step && fresh(run) && !SWAP_IF(*mine, seen, step))
		;
	return LOAD(*theirs) >= step;
}

/* Runs the current context's first op for as long as it may. False once nothing more can happen. */
static bool serve(const struct run *run, uint64_t until)
{
	struct snapshot *draft = run->draft;
	struct member *member = &draft->members[draft->current];
	struct op *op = head_op(run, member);
	uint64_t spent = least(draft->switch_left, until - draft->time);

	draft->switch_left -= spent;
	draft->time += spent;
	if (draft->switch_left || !op)
		return false;

	bool spins = op->step && !has_met(run, op);
	uint64_t left = spins ? NEVER : op->ns - member->head_ns;

	spent = least(op->kernels ? least(left, draft->turn_left) : left, until - draft->time);
	draft->time += spent;
	draft->turn_left -= least(spent, draft->turn_left);
	member->busy_ns += spent;
	if (spent < left) {
		member->head_ns += spins ? 0 : spent;
		return draft->time < until;
	}

	uint64_t pending = PENDING(member->head);

	member->kernels += op->kernels;
	member->head++;
	member->head_ns = 0;
	/* Stamped before the draft is published, so that no finished op lacks its time. */
	if (run->engine && fresh(run))
		SWAP_IF(op->end, pending, draft->time);
	return true;
}

static bool step(const struct run *run, uint64_t until)
{
	struct snapshot *draft = run->draft;
	const struct op *op =
	    draft->current < draft->count ? head_op(run, &draft->members[draft->current]) : NULL;

	/* An event is never interrupted, and runs though the kernel before it used the turn up. */
	if (op && LOAD(op->ready) <= draft->time && (draft->turn_left || !op->kernels))
		return serve(run, until);
	return pass_turn(run, until);
}

/* Returns a draft that stands at the present, made from the published snapshot. */
static struct run begin(struct state *state, uint32_t engine, uint32_t pair)
{
	struct run run = {.state = state, .engine = &state->engines[engine]};

	for (;;) {
		run.base = LOAD(*run.engine);

		uint32_t published = run.base & ((1 << SNAPSHOT_BITS) - 1);

		run.draft = &state->snapshots[published == 2 * pair ? 2 * pair + 1 : 2 * pair];
		copy(run.draft, &state->snapshots[published]);

		uint64_t now = timeline_now();

		while (fresh(&run) && run.draft->time <= now && step(&run, now))
			;
		if (fresh(&run))
			return run;
	}
}

static bool publish(struct run *run)
{
	uint64_t changes = (run->base >> SNAPSHOT_BITS) + 1;
	uint64_t index = (uint64_t)(run->draft - run->state->snapshots);

	return SWAP_IF(*run->engine, run->base, changes << SNAPSHOT_BITS | index);
}

const struct snapshot *timeline_advance(struct state *state, uint32_t engine, uint32_t pair)
{
	for (;;) {
		struct run run = begin(state, engine, pair);

		if (publish(&run))
			return run.draft;
	}
}

const struct member *timeline_member(const struct snapshot *snapshot, uint32_t lane)
{
	for (uint32_t i = 0; i < snapshot->count; i++)
		if (snapshot->members[i].lane == lane)
			return &snapshot->members[i];
	return NULL;
}

uint64_t timeline_predict(struct state *state, const struct snapshot *from, uint32_t lane,
                          uint64_t mark, uint64_t horizon)
{
	struct run run = {.state = state,
	                  .draft = &state->snapshots[(from - state->snapshots) ^ 1]};

	copy(run.draft, from);

	const struct member *member = timeline_member(run.draft, lane);

	while (member && member->head < mark && run.draft->time <= horizon && step(&run, horizon))
		;
	return member && member->head >= mark ? run.draft->time : horizon;
}

void timeline_start(struct state *state)
{
	for (uint64_t engine = 0; engine < MAX_ENGINES; engine++)
		state->engines[engine] = 2 * (MAX_LANES + engine);
}

bool timeline_join(struct state *state, uint32_t engine, uint32_t lane)
{
	for (;;) {
		struct run run = begin(state, engine, MAX_LANES + engine);

		if (run.draft->count == MAX_MEMBERS)
			return false;
		run.draft->members[run.draft->count++] =
		    (struct member){.lane = lane, .head = LOAD(state->lanes[lane].tail)};
		if (publish(&run))
			return true;
	}
}

struct member timeline_leave(struct state *state, uint32_t engine, uint32_t lane)
{
	for (;;) {
		struct run run = begin(state, engine, MAX_LANES + engine);
		struct snapshot *draft = run.draft;
		const struct member *found = timeline_member(draft, lane);

		if (!found)
			return (struct member){0};

		struct member record = *found;
		uint32_t index = (uint32_t)(found - draft->members);

		draft->members[index] = draft->members[--draft->count];
		if (draft->current == index) {
			draft->current = NOBODY;
			draft->switch_left = 0;
		} else if (draft->current == draft->count) {
			draft->current = index;
		}
		if (publish(&run))
			return record;
	}
}
