/* Prints "ready", and then the number and the value of each signal that it gets. SIGTERM ends it.
 */
#include <signal.h>
#include <stdio.h>

int main(void)
{
	siginfo_t info;
	sigset_t all;

	sigfillset(&all);
	sigdelset(&all, SIGTERM);
	sigprocmask(SIG_BLOCK, &all, NULL);
	setlinebuf(stdout);
	puts("ready");
	for (;;)
		if (sigwaitinfo(&all, &info) > 0)
			printf("%d:%d\n", info.si_signo,
			       info.si_code == SI_QUEUE ? info.si_value.sival_int : 0);
}
