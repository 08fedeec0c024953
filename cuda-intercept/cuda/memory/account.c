#include "cuda/memory/account.h"

#include "common/slots.h"

static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;
static struct usage_slot *slot; /* set once, under opening */
static unsigned slot_index;

static void before_fork(void)
{
	pthread_mutex_lock(&opening);
}

static void in_parent(void)
{
	pthread_mutex_unlock(&opening);
}

static void in_child(void)
{
	slot = NULL;
	pthread_mutex_unlock(&opening);
}

/* A child forked while the slot's file is open would keep the slot alive after us. */
__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(before_fork, in_parent, in_child);
}

bool account_open(void)
{
	if (LOAD(slot))
		return true;
	pthread_mutex_lock(&opening);
	if (!slot && slots_take(&slot_index))
		STORE(slot, slot_at(slot_index));
	pthread_mutex_unlock(&opening);
	return LOAD(slot) != NULL;
}

struct usage_account *account_of(unsigned gpu)
{
	return &slot->accounts[gpu];
}

struct parking_report *account_parking(void)
{
	return &slot->parking;
}

void account_note_vulkan(void)
{
	STORE(slot->has_vulkan, true);
}

void account_add(unsigned gpu, bool managed, uint64_t bytes)
{
	if (managed)
		ADD(slot->accounts[gpu].managed, bytes);
	else
		ADD(slot->accounts[gpu].reserved, bytes);
}

void account_remove(unsigned gpu, bool managed, uint64_t bytes)
{
	if (!bytes)
		return;
	if (managed)
		SUBTRACT(slot->accounts[gpu].managed, bytes);
	else
		ADD(slot->accounts[gpu].released, bytes);
}

void account_enter(unsigned gpu, uint64_t reason)
{
	ADD(slot->accounts[gpu].busy, reason);
}

void account_leave(unsigned gpu, uint64_t reason)
{
	SUBTRACT(slot->accounts[gpu].busy, reason);
}

static uint64_t measurement(unsigned gpu)
{
	return LOAD(share.limits->measured[gpu][slot_index]);
}

uint64_t account_unseen(unsigned gpu)
{
	return unseen_bytes(LOAD(slot->accounts[gpu].estimate), measurement(gpu));
}

static void raise_stamp(unsigned gpu, unsigned steps, uint64_t more, uint64_t less)
{
	uint64_t old = LOAD(slot->accounts[gpu].estimate);
	uint64_t bytes;

	do
		bytes = minus(plus(unseen_bytes(old, measurement(gpu)), more), less);
	while (!SWAP_IF(slot->accounts[gpu].estimate, &old, stamped(stamp_of(old) + steps, bytes)));
}

void account_begin_change(unsigned gpu, uint64_t arriving)
{
	STORE(slot->accounts[gpu].arriving, arriving);
	raise_stamp(gpu, 1, arriving, 0);
}

void account_end_change(unsigned gpu, uint64_t gone)
{
	raise_stamp(gpu, 1, 0, gone);
	STORE(slot->accounts[gpu].arriving, minus(LOAD(slot->accounts[gpu].arriving), gone));
}

void account_add_unseen(unsigned gpu, uint64_t bytes)
{
	raise_stamp(gpu, 2, bytes, 0);
}

static bool is_measured(unsigned gpu)
{
	return stamp_of(measurement(gpu)) == stamp_of(LOAD(slot->accounts[gpu].estimate));
}

void account_await_measurement(unsigned gpu)
{
	/*
	 * The sample under way may have begun too early. If the next one has nothing
	 * for us either, NVML does not show this process.
	 */
	for (int samples = 0; samples < 2 && !is_measured(gpu); samples++)
		if (!limiter_await_sample(gpu))
			break;
	STORE(slot->accounts[gpu].arriving, 0);
}

void account_restate_unseen(unsigned gpu, uint64_t bytes)
{
	uint64_t old = LOAD(slot->accounts[gpu].estimate);

	/* A change of context that is under way voids them anyway. */
	if (stamp_of(old) % 2 == 0)
		SWAP_IF(slot->accounts[gpu].estimate, &old, stamped(stamp_of(old) + 2, bytes));
}
