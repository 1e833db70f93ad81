/* What this machine can do between two processes, with no RDMA code in the way.
 *
 *   limits FIGURE NEAR_ADDRESS FAR_ADDRESS FAR_NAMESPACE
 *
 * Prints one number; the table at the end gives the figures and their units. The far end's sockets
 * are made in FAR_NAMESPACE, a file such as /proc/PID/ns/net, which takes root.
 */
#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <netinet/udp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MUST(ok) do { if (!(ok)) { perror(#ok); exit(1); } } while (0)
#define CHILD(body) do { if (!fork()) { alarm(30); body; _exit(0); } } while (0)
#define REPEAT(count) for (int i = 1; i <= (count); i++)
enum { MIB = 1 << 20, CHUNK = 65536 };

static _Atomic int *ping, *pong;
static char source[MIB], sink[MIB];
static struct end { struct sockaddr_in address; int namespace; } near, far;

static double now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec * 1e-9;
}

static double one_way_us(double start, int trips) { return (now() - start) / trips / 2 * 1e6; }
static double gigabytes_a_second(double start, double bytes) { return bytes / (now() - start) / 1e9; }

static int bound(int type, struct end *end)
{
	socklen_t length = sizeof end->address;
	MUST(!setns(end->namespace, CLONE_NEWNET));
	int fd = socket(AF_INET, type, 0);
	MUST(!bind(fd, &end->address, length) && !getsockname(fd, &end->address, &length));
	MUST(!setns(near.namespace, CLONE_NEWNET));
	return fd;
}

static void poll_for(int fd) { while (recv(fd, sink, CHUNK, MSG_DONTWAIT) <= 0); }
static void send_to(int fd, int size, struct end *end) { sendto(fd, source, size, 0, &end->address, sizeof end->address); }
static void sleep_for(_Atomic int *word, int value) { while (*word != value) syscall(SYS_futex, word, FUTEX_WAIT, value - 1, 0); }
static void wake(_Atomic int *word, int value) { *word = value; syscall(SYS_futex, word, FUTEX_WAKE, 1); }

/* The ends are on different processors, as those of a program that spins on its memory are. */
static void move_to_processor(int index)
{
	cpu_set_t allowed, one;
	MUST(!sched_getaffinity(0, sizeof allowed, &allowed));
	index %= CPU_COUNT(&allowed);
	CPU_ZERO(&one);
	for (int cpu = 0; !CPU_COUNT(&one); cpu++)
		if (CPU_ISSET(cpu, &allowed) && !index--)
			CPU_SET(cpu, &one);
	MUST(!sched_setaffinity(0, sizeof one, &one));
}

static double futex_wake(void)
{
	CHILD(move_to_processor(1); REPEAT(20000) { sleep_for(ping, i); wake(pong, i); });
	move_to_processor(0);
	double start = now();
	REPEAT(20000) { wake(ping, i); sleep_for(pong, i); }
	return one_way_us(start, 20000);
}

static double cross_process_copy(void)
{
	struct iovec to = { sink, MIB }, from = { source, MIB };
	pid_t other = fork();
	MUST(other >= 0);
	if (!other) {
		alarm(30);
		pause();
	}
	double start = now();
	REPEAT(5000) MUST(process_vm_readv(other, &to, 1, &from, 1, 0) == MIB);
	double figure = gigabytes_a_second(start, 5000.0 * MIB);
	kill(other, SIGKILL);
	return figure;
}

static int tcp_listener(void)
{
	int listener = bound(SOCK_STREAM, &far);
	MUST(!listen(listener, 1024));
	return listener;
}

static int tcp_client(void)
{
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	MUST(!connect(fd, &far.address, sizeof far.address));
	return fd;
}

static double tcp_connect(void)
{
	int listener = tcp_listener(), fd;
	CHILD(REPEAT(10000) { fd = accept(listener, NULL, NULL); send(fd, source, 1, 0); close(fd); });
	double start = now();
	REPEAT(10000) {
		fd = tcp_client();
		MUST(recv(fd, sink, 1, 0) == 1);
		close(fd);
	}
	return 10000 / (now() - start);
}

static double tcp_stream(void)
{
	int listener = tcp_listener(), fd;
	CHILD(fd = accept(listener, NULL, NULL); while (recv(fd, sink, MIB, 0) > 0));
	fd = tcp_client();
	double start = now();
	REPEAT(30000) MUST(send(fd, source, CHUNK, 0) == CHUNK);
	close(fd);
	wait(NULL);
	return gigabytes_a_second(start, 30000.0 * CHUNK);
}

static double udp_polled(void)
{
	int here = bound(SOCK_DGRAM, &near), there = bound(SOCK_DGRAM, &far);
	CHILD(REPEAT(50000) { poll_for(there); send_to(there, 32, &near); });
	double start = now();
	REPEAT(50000) { send_to(here, 32, &far); poll_for(here); }
	return one_way_us(start, 50000);
}

/* Datagrams the size of an 8-byte SEND, one to a call, with as many in flight as perftest has. */
static double udp_rate(void)
{
	int here = bound(SOCK_DGRAM, &near), there = bound(SOCK_DGRAM, &far);
	CHILD(while (!*ping) *pong += recv(there, sink, CHUNK, MSG_DONTWAIT) > 0);
	double start = now();
	for (int sent = 0; now() < start + 0.5;) {
		if (sent - *pong < 128) {
			send_to(here, 24, &far);
			sent++;
		}
	}
	*ping = 1;
	return *pong / (now() - start) / 1e6;
}

/* Packets the size of RoCEv2's at MTU 4096, with so few in flight that the receiver drops none. */
static double udp_gso(void)
{
	int here = bound(SOCK_DGRAM, &near), there = bound(SOCK_DGRAM, &far);
	int packet = 4112, batch = 15 * packet, on = 1, room = 4 * MIB;
	socklen_t length = sizeof room;
	MUST(!setsockopt(there, SOL_SOCKET, SO_RCVBUF, &room, length));
	MUST(!getsockopt(there, SOL_SOCKET, SO_RCVBUF, &room, &length));
	MUST(!setsockopt(here, SOL_UDP, UDP_SEGMENT, &packet, length));
	MUST(!setsockopt(there, SOL_UDP, UDP_GRO, &on, length));
	int window = room > 4 * MIB ? 16 : 2;
	CHILD(while (!*ping) *pong += recv(there, sink, CHUNK, MSG_DONTWAIT) == batch);
	double start = now();
	for (int sent = 0; now() < start + 1;) {
		if (sent - *pong < window) {
			send_to(here, batch, &far);
			sent++;
		}
	}
	*ping = 1;
	MUST(*pong > window);
	return gigabytes_a_second(start, (double)*pong * batch);
}

static const struct { const char *name; double (*measure)(void); } figures[] = {
	{ "futex_wake", futex_wake },                 /* µs, one way */
	{ "cross_process_copy", cross_process_copy }, /* GB/s */
	{ "tcp_connect", tcp_connect },               /* connections a second */
	{ "tcp_stream", tcp_stream },                 /* GB/s */
	{ "udp_polled", udp_polled },                 /* µs, one way */
	{ "udp_rate", udp_rate },                     /* millions a second */
	{ "udp_gso", udp_gso },                       /* GB/s */
};

static struct end end_at(const char *address, const char *namespace)
{
	struct end end = { .address.sin_family = AF_INET, .namespace = open(namespace, O_RDONLY) };
	MUST(end.namespace >= 0 && inet_aton(address, &end.address.sin_addr));
	return end;
}

int main(int count, char **arguments)
{
	for (size_t i = 0; count == 5 && i < sizeof figures / sizeof *figures; i++) {
		if (strcmp(arguments[1], figures[i].name))
			continue;
		alarm(60);
		near = end_at(arguments[2], "/proc/self/ns/net");
		far = end_at(arguments[3], arguments[4]);
		ping = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
		pong = ping + 64;
		memset(source, 1, MIB);
		memset(sink, 2, MIB);
		printf("%f\n", figures[i].measure());
		wait(NULL);
		return 0;
	}
	fprintf(stderr, "usage: limits FIGURE NEAR_ADDRESS FAR_ADDRESS FAR_NAMESPACE\n");
	return 2;
}
