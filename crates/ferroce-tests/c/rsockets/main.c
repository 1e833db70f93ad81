#include "cases.h"

#include <dirent.h>

int bound(int type, struct sockaddr_in *address)
{
	int socket = rsocket(AF_INET, type, 0);
	socklen_t length = sizeof *address;

	*address = (struct sockaddr_in){ .sin_family = AF_INET };
	address->sin_addr.s_addr = htonl(INADDR_LOOPBACK);
	CHECK(socket >= 0 && rbind(socket, NAME(*address)) == 0);
	CHECK(rgetsockname(socket, (struct sockaddr *)address, &length) == 0 && address->sin_port);
	return socket;
}

/* Each end takes two mappings. */
struct pair connected(void)
{
	struct sockaddr_in address;
	int listener = bound(SOCK_STREAM, &address);
	struct pair pair = { .client = rsocket(AF_INET, SOCK_STREAM, 0) };

	set_option(listener, SOL_RDMA, RDMA_IOMAPSIZE, 2);
	set_option(pair.client, SOL_RDMA, RDMA_IOMAPSIZE, 2);
	CHECK(rlisten(listener, 1) == 0 && rconnect(pair.client, NAME(address)) == 0);
	CHECK((pair.server = raccept(listener, NULL, NULL)) >= 0 && rclose(listener) == 0);
	return pair;
}

void close_pair(struct pair pair)
{
	CHECK(rclose(pair.server) == 0 && rclose(pair.client) == 0);
}

int option(int socket, int level, int name)
{
	int value;
	socklen_t length = sizeof value;

	CHECK(rgetsockopt(socket, level, name, &value, &length) == 0 && length == sizeof value);
	return value;
}

void set_option(int socket, int level, int name, int value)
{
	CHECK(rsetsockopt(socket, level, name, &value, sizeof value) == 0);
}

short await(int socket, short events)
{
	struct pollfd entry = { .fd = socket, .events = events };

	CHECK(rpoll(&entry, 1, PATIENCE) == 1);
	return entry.revents;
}

static int descriptors(void)
{
	DIR *directory = opendir("/proc/self/fd");
	int count = 0;

	while (readdir(directory))
		count++;
	closedir(directory);
	return count;
}

static void closing_frees_descriptors(void)
{
	int before = descriptors();

	for (int round = 0; round < 100; round++)
		close_pair(connected());
	CHECK(descriptors() <= before + 2);
}

#define RUN(name) (puts(#name), fflush(stdout), name())

int main(void)
{
	RUN(connecting_without_blocking);
	RUN(vectors_and_peeking);
	RUN(shutting_down);
	RUN(options);
	RUN(bad_arguments);
	RUN(mapped_buffers);
	RUN(datagrams);
	RUN(polling_a_mix);
	RUN(selecting_a_mix);
	RUN(sets_of_interests);
	RUN(ending_a_wait);
	RUN(forking);
	RUN(edges);
	RUN(closing_on_a_stopped_reader);
	RUN(resetting);
	RUN(sharing_among_threads);
	RUN(closing_under_a_call);
	RUN(reusing_a_number);
	RUN(closing_frees_descriptors);
	puts("all passed");
}
