/*
 * Kills, stops and drops either end of a stream at seeded moments. What the reader gets is a prefix
 * of what was written, and it reads a clean end only after all of that.
 *
 *   rsocket_endings ADDRESS FIRST_SEED COUNT AT_ONCE [CLIENT_NAMESPACE]
 */
#include <arpa/inet.h>
#include <fcntl.h>
#include <rdma/rsocket.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) \
	do { \
		if (!(condition)) { \
			fprintf(stderr, "seed %d, line %d: %s (%m)\n", seed, __LINE__, #condition); \
			exit(1); \
		} \
	} while (0)

enum { WRITER, READER, CHUNK = 150000 };
enum ending { CLOSE, CLOSE_WITHOUT_WAITING, SHUT_DOWN, EXIT, RESET, ENDINGS };
enum blow { STOP, KILL, DROP, BLOWS };

static int seed;
static struct sockaddr_in address = { .sin_family = AF_INET };
static const char *client_namespace;
static unsigned char bytes[CHUNK];
static volatile struct {
	in_port_t port;
	bool is_open[2], has_finished, saw_end;
	long accepted, received;
} *shared;

static unsigned char byte_at(long offset)
{
	return offset % 251 + offset / 65521;
}

static int open_end(int role, bool listens)
{
	socklen_t length = sizeof address;
	int socket;

	if (!listens && client_namespace)
		CHECK(setns(open(client_namespace, O_RDONLY), CLONE_NEWNET) == 0);
	CHECK((socket = rsocket(AF_INET, SOCK_STREAM, 0)) >= 0);
	if (listens) {
		CHECK(rbind(socket, (struct sockaddr *)&address, length) == 0 && rlisten(socket, 1) == 0);
		CHECK(rgetsockname(socket, (struct sockaddr *)&address, &length) == 0);
		shared->port = address.sin_port;
		CHECK((socket = raccept(socket, NULL, NULL)) >= 0);
	} else {
		while (!(address.sin_port = shared->port))
			usleep(1000);
		CHECK(rconnect(socket, (struct sockaddr *)&address, length) == 0);
	}
	for (shared->is_open[role] = true; !shared->is_open[!role];)
		usleep(200);
	return socket;
}

static void write_all(int socket, long total, enum ending ending)
{
	while (shared->accepted < total) {
		long length = 1 + random() % (random() % 2 ? CHUNK : 100);
		for (long index = 0; index < length; index++)
			bytes[index] = byte_at(shared->accepted + index);
		if ((length = rsend(socket, bytes, length, 0)) < 0)
			_exit(0);
		shared->accepted += length;
	}
	shared->has_finished = ending != RESET;
	if (ending == CLOSE_WITHOUT_WAITING)
		rfcntl(socket, F_SETFL, O_NONBLOCK);
	if (ending == RESET)
		rsetsockopt(socket, SOL_SOCKET, SO_LINGER, &(struct linger){ 1, 0 }, sizeof(struct linger));
	if (ending == SHUT_DOWN)
		rshutdown(socket, SHUT_WR);
	else if (ending != EXIT)
		rclose(socket);
	if (ending == CLOSE || ending == SHUT_DOWN)
		_exit(0);
}

static void read_all(int socket, long most)
{
	long length = 1;

	while (shared->received < most && (length = rrecv(socket, bytes, 1 + random() % CHUNK, 0)) > 0) {
		for (long index = 0; index < length; index++)
			CHECK(bytes[index] == byte_at(shared->received + index));
		shared->received += length;
	}
	shared->saw_end = length == 0;
	rclose(socket);
}

static void run(void)
{
	srandom(seed);
	int listener = random() % 2, victim = random() % 2, status;
	enum ending ending = random() % ENDINGS;
	enum blow blow = random() % BLOWS;
	long total = 1 + random() % 2000000, most = blow == DROP ? random() % total : 1L << 40;
	pid_t ends[2];

	shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	for (int role = WRITER; role <= READER; role++) {
		CHECK((ends[role] = fork()) >= 0);
		if (ends[role] == 0) {
			int socket = open_end(role, role == listener);
			role == WRITER ? write_all(socket, total, ending) : read_all(socket, most);
			exit(0);
		}
	}
	/* Half of the blows come as the writer finishes. */
	long moment = random() % 2 ? total : 1 + random() % total;
	while (blow != DROP && shared->accepted < moment)
		usleep(100);
	if (blow != DROP)
		kill(ends[victim], blow == KILL ? SIGKILL : SIGSTOP);
	if (blow == STOP)
		usleep(random() % 200000), kill(ends[victim], SIGCONT);
	for (int role = WRITER; role <= READER; role++)
		CHECK(waitpid(ends[role], &status, 0) > 0 && (status == 0 || (blow == KILL && role == victim)));

	if (shared->saw_end)
		CHECK(shared->has_finished && shared->received == shared->accepted);
	else
		CHECK(blow != STOP || ending == RESET);
	puts(shared->saw_end ? "whole" : "cut short");
	exit(0);
}

int main(int count, char **words)
{
	int status, running = 0;

	CHECK(count >= 5 && inet_pton(AF_INET, words[1], &address.sin_addr) == 1);
	client_namespace = words[5];
	for (seed = atoi(words[2]); seed < atoi(words[2]) + atoi(words[3]); seed++) {
		if (fork() == 0)
			run();
		if (++running >= atoi(words[4]))
			CHECK(wait(&status) > 0 && status == 0);
	}
	while (wait(&status) > 0)
		CHECK(status == 0);
}
