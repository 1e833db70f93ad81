#include "cases.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>

enum { BYTES = 64 << 10 };
static char bytes[BYTES];

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static void set_linger(int socket, int seconds)
{
	struct linger linger = { 1, seconds };

	CHECK(rsetsockopt(socket, SOL_SOCKET, SO_LINGER, &linger, sizeof linger) == 0);
}

static void reap(pid_t child)
{
	int status;

	CHECK(waitpid(child, &status, 0) == child && status == 0);
}

enum ending { BLOCKING, NOT_BLOCKING, LINGERING, EXITING, ENDINGS };

/* The reader stays stopped until the writer has closed or, for the first and last kind, ended. */
static void write_to_stopped(enum ending ending)
{
	struct sockaddr_in address;
	int listener = bound(SOCK_STREAM, &address), socket, told[2];
	pid_t reader, writer;

	CHECK(pipe(told) == 0 && rlisten(listener, 1) == 0 && (reader = fork()) >= 0);
	if (reader == 0) {
		CHECK(close(told[1]) == 0);
		CHECK(rconnect(socket = rsocket(AF_INET, SOCK_STREAM, 0), NAME(address)) == 0);
		CHECK(rread(socket, bytes, 1) == 1 && raise(SIGSTOP) == 0);
		CHECK(rrecv(socket, bytes, BYTES, MSG_WAITALL) == BYTES && bytes[BYTES - 1] == 'x');
		CHECK(rread(socket, bytes, 1) == 0);
		exit(0);
	}
	CHECK((socket = raccept(listener, NULL, NULL)) >= 0 && rwrite(socket, "", 1) == 1);
	CHECK(waitpid(reader, NULL, WUNTRACED) == reader);
	memset(bytes, 'x', BYTES);
	CHECK(rsend(socket, bytes, BYTES, 0) == BYTES);

	/* A third process lets it go on. */
	CHECK((writer = getpid(), fork()) >= 0);
	if (getpid() != writer) {
		CHECK(close(told[1]) == 0 && read(told[0], bytes, 1) >= 0);
		_exit(kill(reader, SIGCONT));
	}
	if (ending == EXITING)
		exit(0);
	if (ending == NOT_BLOCKING)
		CHECK(rfcntl(socket, F_SETFL, O_NONBLOCK) == 0);
	if (ending == LINGERING)
		set_linger(socket, 3);
	double start = now();
	CHECK(rclose(socket) == 0);
	double took = now() - start;
	CHECK(ending == NOT_BLOCKING ? took < 1.9 : took < 20 && (ending != LINGERING || took >= 3));
	if (ending == BLOCKING)
		_exit(0);
	CHECK(write(told[1], "", 1) == 1);
	reap(reader);
	exit(0);
}

void closing_on_a_stopped_reader(void)
{
	int status;

	/* Readers that outlive their writers report here. */
	CHECK(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
	for (enum ending ending = 0; ending < ENDINGS; ending++)
		if (fork() == 0)
			write_to_stopped(ending);
	while (wait(&status) > 0)
		CHECK(status == 0);
}

void resetting(void)
{
	struct sockaddr_in address;
	struct pair pair = connected();
	struct linger linger;
	socklen_t length = sizeof linger;
	int listener = bound(SOCK_STREAM, &address), socket;
	pid_t child;

	CHECK(rgetsockopt(pair.client, SOL_SOCKET, SO_LINGER, &linger, &length) == 0 && !linger.l_onoff);
	set_linger(pair.client, 0);
	CHECK(rclose(pair.client) == 0);
	FAILS(rread(pair.server, bytes, 1), ECONNRESET);
	CHECK(rclose(pair.server) == 0);

	/* A peer dies with bytes on their way to it: reading and closing both say so. */
	CHECK(rlisten(listener, 1) == 0 && (child = fork()) >= 0);
	if (child == 0) {
		CHECK(rconnect(socket = rsocket(AF_INET, SOCK_STREAM, 0), NAME(address)) == 0);
		CHECK(rread(socket, bytes, 1) == 1 && rwrite(socket, "x", 1) == 1);
		raise(SIGSTOP);
	}
	CHECK((socket = raccept(listener, NULL, NULL)) >= 0 && rwrite(socket, "", 1) == 1);
	CHECK(waitpid(child, NULL, WUNTRACED) == child && rwrite(socket, "lost", 4) == 4);
	CHECK(kill(child, SIGKILL) == 0 && waitpid(child, NULL, 0) == child);
	CHECK(rread(socket, bytes, 2) == 1 && rread(socket, bytes, 1) == -1 && rclose(socket) == -1);
	FAILS(rclose(socket), EBADF);
	CHECK(rclose(listener) == 0);
}
