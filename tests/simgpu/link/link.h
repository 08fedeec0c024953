/* How a simulated library reaches its node, and which of the node's devices it may use. */
#ifndef SIMGPU_LINK_H
#define SIMGPU_LINK_H

#include "../state.h"

#define EXPORT __attribute__((visibility("default")))
#define UNUSED __attribute__((unused))
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define MIB ((uint64_t)1 << 20)

/* Set by link_open. The descriptors stay open: closing the first would drop the process's lock. */
extern struct state *node;
extern int node_fd, backing_fd;

/* Maps the node's state, once. Callers take turns. */
bool link_open(void);

/* Returns a new connection to the server, or -1. */
int link_dial(void);

/* Sends the message and puts the answer in its place, with up to two descriptors in `fds`. */
enum refusal link_ask(int connection, struct message *message, int *fds);

/* The same, on a connection of its own. */
enum refusal link_ask_once(struct message *message);

bool link_lacks(const char *symbol);

/* Whether the device nodes are there and the device cgroup allows them. */
bool link_may_use_driver(void);
bool link_may_use_card(const struct card *card);
bool link_may_use_partition(const struct card *card, int instance, int part);

/* The inode of a path, or of the descriptor if the path is empty; 0 if there is none. */
uint64_t link_inode(int fd, const char *path);

/* What all processes hold on a card, or on one of its instances. */
uint64_t link_used(const struct card *card, int instance);

uint64_t link_now(void);
void link_sleep(uint64_t ns);

/* Uses up that much time on the CPU. */
void link_spin(uint64_t ns);

static inline uint64_t account_held(const struct account *account)
{
	return LOAD(account->units) >> 32 << UNIT_SHIFT;
}

#endif
