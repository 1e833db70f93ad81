#include "cases.h"

#include <signal.h>

enum { THREADS = 3, RECORDS = 100, HEAD = 8, SIZE = 50008, TOO_MUCH = 1 << 20 };
static char plenty[TOO_MUCH];

static void *write_records(void *socket)
{
	char record[SIZE];
	struct iovec parts[] = { { record, HEAD }, { record + HEAD, SIZE - HEAD } };

	for (int index = 0; index < RECORDS; index++) {
		memset(record, gettid() + index, SIZE);
		CHECK((index % 2 ? rwritev(*(int *)socket, parts, 2) : rwrite(*(int *)socket, record, SIZE)) == SIZE);
	}
	return NULL;
}

static void *read_records(void *socket)
{
	char record[SIZE];

	for (int index = 0; index < RECORDS; index++) {
		CHECK(rrecv(*(int *)socket, record, SIZE, MSG_WAITALL) == SIZE);
		CHECK(memcmp(record, record + 1, SIZE - 1) == 0);
	}
	return NULL;
}

static void *write_too_much(void *socket)
{
	return (void *)rwrite(*(int *)socket, plenty, TOO_MUCH);
}

void sharing_among_threads(void)
{
	struct pair pair = connected();
	pthread_t threads[2 * THREADS], writer;

	for (int index = 0; index < 2 * THREADS; index++)
		threads[index] = index % 2 ? start(write_records, &pair.client) : start(read_records, &pair.server);
	for (int index = 0; index < 2 * THREADS; index++)
		outcome(threads[index]);

	/* A call that is cancelled halfway lets the others in. */
	writer = start(write_too_much, &pair.client);
	CHECK(await(pair.server, POLLIN) == POLLIN);
	FAILS(rsend(pair.client, "x", 1, MSG_DONTWAIT), EAGAIN);
	CHECK(pthread_cancel(writer) == 0 && outcome(writer) == PTHREAD_CANCELED);
	CHECK(rread(pair.server, plenty, TOO_MUCH) > 0);
	while (rsend(pair.client, "x", 1, MSG_DONTWAIT) != 1)
		CHECK(errno == EAGAIN && (rrecv(pair.server, plenty, TOO_MUCH, MSG_DONTWAIT) > 0 || errno == EAGAIN));
	close_pair(pair);
}

static void *read_in_vain(void *socket)
{
	char byte;

	FAILS(rread(*(int *)socket, &byte, 1), EBADF);
	return NULL;
}

static void *write_in_vain(void *socket)
{
	while (rwrite(*(int *)socket, plenty, TOO_MUCH) > 0)
		;
	CHECK(errno == EBADF);
	return NULL;
}

/* The peer has not ended its stream, so no call may say that it has. */
void closing_under_a_call(void)
{
	for (int round = 0; round < 6; round++) {
		struct pair pair = connected();
		struct linger linger = { .l_onoff = round % 2 };
		pthread_t reader = start(read_in_vain, &pair.client), writer = start(write_in_vain, &pair.client);

		CHECK(rsetsockopt(pair.client, SOL_SOCKET, SO_LINGER, &linger, sizeof(linger)) == 0);
		pause_briefly();
		CHECK(rclose(pair.client) == 0);
		outcome(reader);
		outcome(writer);
		CHECK(rclose(pair.server) == 0);
	}
}

static int entered[2], may_return[2];

static void hold(int signal)
{
	char byte = signal;

	CHECK(write(entered[1], &byte, 1) == 1 && read(may_return[0], &byte, 1) == 1);
}

/* A signal's handler holds a writer in the middle of its call, while its number changes hands. */
void reusing_a_number(void)
{
	struct sockaddr_in address;
	struct pair pair = connected();
	int listener = bound(SOCK_STREAM, &address), number = pair.client, spare[64], count = 0, server;
	pthread_t writer = start(write_too_much, &pair.client);
	char byte;

	CHECK(pipe(entered) == 0 && pipe(may_return) == 0 && rlisten(listener, 1) == 0);
	CHECK(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = hold, .sa_flags = SA_RESTART }, NULL) == 0);
	CHECK(await(pair.server, POLLIN) == POLLIN && usleep(300000) == 0);
	CHECK(pthread_kill(writer, SIGUSR1) == 0 && read(entered[0], &byte, 1) == 1 && rclose(number) == 0);
	while ((spare[count] = dup(0)) != number)
		CHECK(++count < 64);
	CHECK(close(number) == 0 && rsocket(AF_INET, SOCK_STREAM, 0) == number);
	CHECK(rconnect(number, NAME(address)) == 0 && (server = raccept(listener, NULL, NULL)) >= 0);
	CHECK(write(may_return[1], "", 1) == 1 && (long)outcome(writer) < TOO_MUCH);
	CHECK(rclose(number) == 0 && rread(server, &byte, 1) == 0);
	while (count > 0)
		close(spare[--count]);
	close_pair((struct pair){ server, pair.server });
	CHECK(rclose(listener) == 0);
}
