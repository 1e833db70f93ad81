/* Checks the RC data path between two processes, byte by byte.
 *
 *   data_path target|requester ADDRESS [--soft-roce] [PREFIX]
 *
 * The target listens on ADDRESS. Give both the same options: --soft-roce leaves out the cases that
 * Soft-RoCE gets wrong, and PREFIX picks cases by name.
 */
#include <netdb.h>
#include <netinet/tcp.h>

#include "data_path.h"

enum { MAX_CASES = 128 };

bool requester, target;
struct ibv_context *device;
int gid_index;

static struct entry { const char *name; void (*run)(void); bool for_soft_roce; } cases[MAX_CASES];
static int case_count, control;
static const char *current = "set-up";

void add_case(const char *name, void (*run)(void), bool for_soft_roce)
{
	CHECK(case_count < MAX_CASES);
	cases[case_count++] = (struct entry){ name, run, for_soft_roce };
}

void fail(const char *file, int line, const char *what, long got, long wanted)
{
	fprintf(stderr, "FAILED %s: %s:%d: %s is %ld, not %ld (errno: %m)\n", current, basename(file), line,
		what, got, wanted);
	exit(1);
}

void swap(const void *mine, void *theirs, size_t size)
{
	EQUAL(send(control, mine, size, MSG_NOSIGNAL), size);
	bool peer_answered = recv(control, theirs, size, MSG_WAITALL) == (ssize_t)size;
	CHECK(peer_answered);
}

void meet(void)
{
	char token = 0;
	swap(&token, &token, 1);
}

static void open_control(const char *address)
{
	struct addrinfo *at, hints = { .ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM };
	int on = 1;
	EQUAL(getaddrinfo(address, "18600", &hints, &at), 0);
	control = socket(at->ai_family, SOCK_STREAM, 0);
	if (target) {
		int listener = control;
		EQUAL(setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on), 0);
		EQUAL(bind(listener, at->ai_addr, at->ai_addrlen), 0);
		EQUAL(listen(listener, 1), 0);
		control = accept(listener, NULL, NULL);
		close(listener);
	} else {
		EQUAL(connect(control, at->ai_addr, at->ai_addrlen), 0);
	}
	EQUAL(setsockopt(control, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), 0);
	freeaddrinfo(at);
}

/* The device and GID that have the control connection's local address. */
static void open_device(void)
{
	union { struct sockaddr any; struct sockaddr_in four; struct sockaddr_in6 six; } local;
	union ibv_gid gid, wanted = { .raw = { [10] = 0xff, [11] = 0xff } };
	EQUAL(getsockname(control, &local.any, &(socklen_t){ sizeof local }), 0);
	if (local.any.sa_family == AF_INET)
		memcpy(wanted.raw + 12, &local.four.sin_addr, 4);
	else
		memcpy(wanted.raw, &local.six.sin6_addr, 16);

	struct ibv_device **list = ibv_get_device_list(NULL);
	for (int i = 0; list && list[i]; i++) {
		CHECK(device = ibv_open_device(list[i]));
		for (gid_index = 0; gid_index < 8; gid_index++) {
			if (!ibv_query_gid(device, 1, gid_index, &gid) && !memcmp(&gid, &wanted, sizeof gid)) {
				ibv_free_device_list(list);
				return;
			}
		}
		EQUAL(ibv_close_device(device), 0);
	}
	CHECK(!"a device has the address");
}

int main(int count, char **arguments)
{
	bool soft_roce = count > 3 && !strcmp(arguments[3], "--soft-roce");
	const char *prefix = count > 3 + soft_roce ? arguments[3 + soft_roce] : "";
	int passed = 0;
	if (count < 3) {
		fprintf(stderr, "usage: data_path target|requester ADDRESS [--soft-roce] [PREFIX]\n");
		return 2;
	}
	target = !strcmp(arguments[1], "target");
	requester = !target;
	setlinebuf(stdout);
	open_control(arguments[2]);
	open_device();
	for (struct entry *entry = cases; entry < cases + case_count; entry++) {
		if (strncmp(entry->name, prefix, strlen(prefix)) || (soft_roce && !entry->for_soft_roce))
			continue;
		current = entry->name;
		open_endpoint();
		entry->run();
		meet();
		close_endpoint();
		printf("ok %s\n", current);
		passed++;
	}
	EQUAL(ibv_close_device(device), 0);
	return !passed;
}
