#include "cases.h"

#include <dlfcn.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/wait.h>

void pause_briefly(void)
{
	usleep(20000);
}

static void *write_later(void *socket)
{
	pause_briefly();
	CHECK(rwrite(*(int *)socket, "x", 1) == 1);
	return NULL;
}

pthread_t start(void *(*work)(void *), int *socket)
{
	pthread_t thread;

	CHECK(pthread_create(&thread, NULL, work, socket) == 0);
	return thread;
}

void polling_a_mix(void)
{
	struct pair pair = connected();
	int ends[2];
	pthread_t writer;

	CHECK(pipe(ends) == 0);
	struct pollfd entries[] = { { ends[0], POLLIN, 0 }, { -1, POLLIN, 0 }, { pair.server, POLLIN, 0 } };
	CHECK(rpoll(entries, 3, 0) == 0 && rpoll(entries, 3, 10) == 0);
	writer = start(write_later, &pair.client);
	CHECK(rpoll(entries, 3, -1) == 1 && entries[2].revents == POLLIN);
	CHECK(pthread_join(writer, NULL) == 0 && write(ends[1], "x", 1) == 1);
	CHECK(rpoll(entries, 3, -1) == 2 && entries[0].revents == POLLIN && !entries[1].revents);
	CHECK(close(ends[0]) == 0 && close(ends[1]) == 0);
	CHECK(rpoll(entries, 1, -1) == 1 && entries[0].revents == POLLNVAL);
	close_pair(pair);
}

void selecting_a_mix(void)
{
	struct pair pair = connected();
	fd_set reading, writing;
	int ends[2];
	pthread_t writer;

	CHECK(pipe(ends) == 0);
	FD_ZERO(&reading);
	FD_SET(ends[0], &reading);
	FD_SET(pair.server, &reading);
	writing = reading;
	CHECK(rselect(FD_SETSIZE, &writing, NULL, NULL, &(struct timeval){ .tv_usec = 100 }) == 0);
	CHECK(!FD_ISSET(pair.server, &writing));
	writer = start(write_later, &pair.client);
	CHECK(rselect(FD_SETSIZE, &reading, NULL, NULL, NULL) == 1 && pthread_join(writer, NULL) == 0);
	CHECK(FD_ISSET(pair.server, &reading) && !FD_ISSET(ends[0], &reading));
	FD_SET(ends[1], &writing);
	FD_SET(pair.server, &writing);
	CHECK(rselect(FD_SETSIZE, &reading, &writing, NULL, NULL) == 3);
	CHECK(close(ends[0]) == 0 && close(ends[1]) == 0);
	FAILS(rselect(FD_SETSIZE, NULL, &writing, NULL, NULL), EBADF);
	close_pair(pair);
}

/* The system's librdmacm may be too old to link these against. */
void sets_of_interests(void)
{
	int (*create)(int) = dlsym(RTLD_DEFAULT, "repoll_create");
	int (*control)(int, int, int, struct epoll_event *) = dlsym(RTLD_DEFAULT, "repoll_ctl");
	int (*next)(int, struct epoll_event *, int, int) = dlsym(RTLD_DEFAULT, "repoll_wait");
	struct epoll_event level = { EPOLLIN, { .u64 = 1 } }, once = { EPOLLIN | EPOLLONESHOT, { .u64 = 2 } };
	struct epoll_event got[2];
	struct pair pair = connected();
	int set = create(0), ends[2];
	pthread_t writer;

	CHECK(set >= 0 && pipe(ends) == 0 && control(set, EPOLL_CTL_ADD, pair.server, &level) == 0);
	FAILS(control(set, EPOLL_CTL_ADD, pair.server, &level), EEXIST);
	FAILS(control(set, EPOLL_CTL_MOD, ends[0], &once), ENOENT);
	FAILS(next(pair.server, got, 2, 0), EINVAL);
	CHECK(control(set, EPOLL_CTL_ADD, ends[0], &once) == 0 && next(set, got, 2, 5) == 0);
	writer = start(write_later, &pair.client);
	CHECK(next(set, got, 2, -1) == 1 && got[0].data.u64 == 1 && got[0].events == EPOLLIN);
	CHECK(pthread_join(writer, NULL) == 0 && write(ends[1], "x", 1) == 1);
	/* With room for one, they take turns. */
	CHECK(await(set, POLLIN) == POLLIN && next(set, got, 1, 0) == 1 && next(set, got + 1, 1, 0) == 1);
	CHECK(got[0].data.u64 + got[1].data.u64 == 3);
	CHECK(next(set, got, 2, 0) == 1 && got[0].data.u64 == 1);
	close_pair(pair);
	CHECK(next(set, got, 2, 0) == 0 && control(set, EPOLL_CTL_MOD, ends[0], &once) == 0);
	CHECK(next(set, got, 2, 0) == 1 && control(set, EPOLL_CTL_DEL, ends[0], NULL) == 0);
	CHECK(rclose(set) == 0 && close(ends[0]) == 0 && close(ends[1]) == 0);
}

void edges(void)
{
	int (*create)(int) = dlsym(RTLD_DEFAULT, "repoll_create");
	int (*control)(int, int, int, struct epoll_event *) = dlsym(RTLD_DEFAULT, "repoll_ctl");
	int (*next)(int, struct epoll_event *, int, int) = dlsym(RTLD_DEFAULT, "repoll_wait");
	struct epoll_event input = { EPOLLIN | EPOLLET, { 0 } }, output = { EPOLLOUT | EPOLLET, { 0 } }, got;
	struct sockaddr_in address, other;
	struct pair pair = connected();
	int set = create(0), ends[2], listener = bound(SOCK_STREAM, &address), datagram = bound(SOCK_DGRAM, &other);
	static char bytes[10000];
	long unread = 3, count;

	/* Each arrival is reported once, although nothing is read. */
	CHECK(pipe(ends) == 0 && rlisten(listener, 3) == 0);
	int watched[] = { pair.server, ends[0], listener, datagram }, clients[3];
	for (int index = 0; index < 4; index++)
		CHECK(control(set, EPOLL_CTL_ADD, watched[index], &input) == 0);
	for (int round = 0; round < 3; round++) {
		pthread_t writer = start(write_later, &pair.client);
		CHECK(next(set, &got, 1, PATIENCE) == 1 && got.events == EPOLLIN && !outcome(writer));
		CHECK(next(set, &got, 1, 5) == 0 && write(ends[1], "x", 1) == 1);
		CHECK(next(set, &got, 1, PATIENCE) == 1 && next(set, &got, 1, 5) == 0);
		CHECK(rconnect(clients[round] = rsocket(AF_INET, SOCK_STREAM, 0), NAME(address)) == 0);
		CHECK(next(set, &got, 1, PATIENCE) == 1 && next(set, &got, 1, 5) == 0);
		CHECK(rsendto(datagram, "x", 1, 0, NAME(other)) == 1);
		CHECK(next(set, &got, 1, PATIENCE) == 1 && next(set, &got, 1, 5) == 0);
	}

	/* Room is reported at first, and then after each write that found none. */
	CHECK(control(set, EPOLL_CTL_DEL, pair.server, NULL) == 0 && control(set, EPOLL_CTL_ADD, pair.client, &output) == 0);
	CHECK(next(set, &got, 1, PATIENCE) == 1 && got.events == EPOLLOUT && next(set, &got, 1, 5) == 0);
	for (int round = 0; round < 3; round++) {
		while ((count = rsend(pair.client, bytes, sizeof bytes, MSG_DONTWAIT)) > 0)
			unread += count;
		while (unread > 0 && (count = rread(pair.server, bytes, sizeof bytes)) > 0)
			unread -= count;
		CHECK(next(set, &got, 1, PATIENCE) == 1 && got.events == EPOLLOUT && next(set, &got, 1, 5) == 0);
	}
	CHECK(rclose(pair.server) == 0 && next(set, &got, 1, PATIENCE) == 1 && got.events & EPOLLHUP);
	CHECK(next(set, &got, 1, 5) == 0 && close(ends[0]) == 0 && close(ends[1]) == 0);
	int handles[] = { set, pair.client, listener, datagram, clients[0], clients[1], clients[2] };
	for (int index = 0; index < 7; index++)
		CHECK(rclose(handles[index]) == 0);
}

/* Gives what rread returned, or minus its errno. */
static void *read_byte(void *socket)
{
	char byte;
	long count = rread(*(int *)socket, &byte, 1);

	return (void *)(count < 0 ? -errno : count);
}

void *outcome(pthread_t thread)
{
	void *result;

	CHECK(pthread_join(thread, &result) == 0);
	return result;
}

static void ignore(int signal)
{
	(void)signal;
}

void ending_a_wait(void)
{
	struct pair pair = connected();
	pthread_t reader = start(read_byte, &pair.server), other;
	void *result;

	pause_briefly();
	CHECK(pthread_cancel(reader) == 0 && outcome(reader) == PTHREAD_CANCELED);

	CHECK(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = ignore }, NULL) == 0);
	reader = start(read_byte, &pair.server);
	while (pause_briefly(), pthread_tryjoin_np(reader, &result) != 0)
		pthread_kill(reader, SIGUSR1);
	CHECK(result == (void *)-EINTR);

	reader = start(read_byte, &pair.server), other = start(read_byte, &pair.server);
	pause_briefly();
	CHECK(rwrite(pair.client, "ab", 2) == 2);
	CHECK(outcome(reader) == (void *)1 && outcome(other) == (void *)1);

	reader = start(read_byte, &pair.server), other = start(read_byte, &pair.client);
	pause_briefly();
	CHECK(rshutdown(pair.server, SHUT_RD) == 0 && outcome(reader) == NULL);
	CHECK(rclose(pair.client) == 0);
	result = outcome(other);
	CHECK((result == (void *)-EBADF || result == NULL) && rclose(pair.server) == 0);
}

void forking(void)
{
	struct sockaddr_in address;
	struct pair pair = connected();
	int listener = bound(SOCK_STREAM, &address), status, socket;
	char byte = 0;
	pid_t child;

	CHECK(rlisten(listener, 1) == 0 && (child = fork()) >= 0);
	if (child == 0) {
		socket = rsocket(AF_INET, SOCK_STREAM, 0);
		FAILS(rwrite(pair.client, "c", 1), EBADF);
		close_pair(pair);
		CHECK(rclose(listener) == 0 && rconnect(socket, NAME(address)) == 0);
		CHECK(rwrite(socket, "c", 1) == 1 && rread(socket, &byte, 1) == 1);
		exit(0);
	}
	CHECK((socket = raccept(listener, NULL, NULL)) >= 0 && rread(socket, &byte, 1) == 1 && byte == 'c');
	CHECK(rwrite(socket, "p", 1) == 1 && waitpid(child, &status, 0) == child && status == 0);
	/* The child did not close, but its exit ends the stream, as with TCP. */
	CHECK(rread(socket, &byte, 1) == 0 && rclose(socket) == 0 && rclose(listener) == 0);
	CHECK(rwrite(pair.client, "p", 1) == 1 && rread(pair.server, &byte, 1) == 1 && byte == 'p');
	close_pair(pair);
}
