/*
 * What Go cannot do for a supervisor. Its runtime replaces the signal dispositions that the
 * process was started with before any Go code runs, merges real-time signals, keeps some signals
 * for itself and hides who sent one. It also cannot fork without running another program.
 */
#ifndef GPU_SHARED_NATIVE_H
#define GPU_SHARED_NATIVE_H

#include <stdbool.h>
#include <stdint.h>

/* A signal that this process caught. */
struct caught {
	int signal, code, sender;
	int64_t time; /* on CLOCK_MONOTONIC */
	uint64_t value;
};

/* What the witness is asked. It answers with the pid of the signal's sender, or with -1. */
struct question {
	int signal; /* did it get this one too? */
	/* If set, a /proc/PID/stat: until the next question, wake the asker once that one runs. */
	char stat[32];
};

/* Gives signals their first dispositions back. Those that were blocked are caught, into the pipe.
 */
void restore_signals(int pipe);

/* Catches every signal from now on, into the pipe. The calling thread must live on. */
void catch_signals(void);

/* Takes a signal's default action. */
void suffer(int signal);

void send_signal(int pid, const struct caught *caught);

/* The child waits for a byte on the socket. If it cannot run the command, it writes an errno back.
 */
int fork_command(int socket, const char *path, char **argv, char **envp);

/* When the socket closes, the witness runs this program with the arguments `successor`, or ends. */
int fork_witness(int socket, char **successor);

bool may_mount(void);

#endif
