/*
 * Runs one case, named by the first argument.
 *
 *   transfer PEER ROUNDS FILE   exchanges with PEER (or with whoever connects, if that is "listen"),
 *                               prints "verified", and serves the peer until FILE exists
 *   kills COUNT [NAMESPACE OWN-ADDRESS THEIR-ADDRESS]
 *                               stops and kills peers that fork, all under traffic
 *   threads SECONDS             eight threads in each of two processes connect, exchange and destroy
 *   epoll COMPLETIONS           waits for that many completions through edge-triggered epoll
 *   farewell HOW [NETNS ADDRESS] talks with a peer that leaves at once, by "exit" or "disconnect"
 *   scarce WHAT                 connects with ever more "descriptors" or "memory" allowed
 *   starved                     is connected to while it has no descriptor free
 *   watcher                     destroys an id whose event another thread is about to read
 *   event_loop PEER             sleeps in epoll_wait between messages from PEER, or "listen"
 *   deny WHAT COMMAND...        runs a command with "process_vm_readv" or "ipv6" forbidden
 */
#include "faults.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

void require(bool worked, const char *call)
{
	if (worked)
		return;
	fprintf(stderr, "%s: %s\n", call, strerrorname_np(errno));
	exit(REFUSED);
}

void check(bool holds, const char *fact)
{
	if (holds)
		return;
	fprintf(stderr, "expected: %s\n", fact);
	exit(1);
}

double milliseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

pid_t start_child(void (*work)(void *), void *argument)
{
	long seed = random();
	pid_t child = fork();

	require(child >= 0, "fork");
	if (child)
		return child;
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	srandom(seed);
	work(argument);
	exit(0);
}

int await_child(pid_t child)
{
	int status;

	require(waitpid(child, &status, WUNTRACED) == child, "waitpid");
	return status;
}

void tell(int pipe_end)
{
	require(write(pipe_end, "", 1) == 1, "write");
}

void hear(int pipe_end)
{
	char byte;

	check(read(pipe_end, &byte, 1) == 1, "the other process gets this far");
}

static void case_transfer(char **arguments)
{
	struct end end;

	if (strcmp(arguments[0], "listen"))
		connect_end(&end, arguments[0], 7471);
	else
		accept_end(&end, listen_on(7471));
	for (int round = 0; round < atoi(arguments[1]); round++)
		check(exchange(&end), "every exchange succeeds");
	while (end.received < end.sent)
		serve(&end, 20);
	printf("verified\n");
	while (access(arguments[2], F_OK))
		usleep(20000);
}

int main(int count, char **arguments)
{
#define CASE(name, least) {#name, least, case_##name}
	static const struct {
		const char *name;
		int least;
		void (*run)(char **);
	} cases[] = {CASE(transfer, 3), CASE(kills, 1),   CASE(threads, 1), CASE(epoll, 1),
		     CASE(scarce, 1),   CASE(starved, 0), CASE(deny, 2),    CASE(farewell, 1),
		     CASE(watcher, 0),  CASE(event_loop, 1)};

	setlinebuf(stdout);
	srandom(getpid());
	for (size_t index = 0; index < sizeof(cases) / sizeof(cases[0]); index++) {
		if (count >= 2 + cases[index].least && !strcmp(arguments[1], cases[index].name)) {
			cases[index].run(arguments + 2);
			return 0;
		}
	}
	check(false, "a case and its arguments");
}
