/* Brings ids to the states in which cases start. */
#include <ifaddrs.h>
#include <netdb.h>

#include "trace.h"

struct sockaddr *at(const char *address, int port)
{
	struct addrinfo *found, hints = { .ai_flags = AI_NUMERICHOST };
	struct sockaddr_storage *result = calloc(1, sizeof *result);
	MUST(getaddrinfo(address, NULL, &hints, &found));
	memcpy(result, found->ai_addr, found->ai_addrlen);
	((struct sockaddr_in *)result)->sin_port = htons(port);
	freeaddrinfo(found);
	return (struct sockaddr *)result;
}

/* With its scope: "fe80::...%eth0". */
const char *link_local(void)
{
	static char host[NI_MAXHOST];
	struct ifaddrs *all;
	MUST(getifaddrs(&all));
	for (struct ifaddrs *one = all; one; one = one->ifa_next) {
		struct sockaddr_in6 *six = (void *)one->ifa_addr;
		if (six && six->sin6_family == AF_INET6 && six->sin6_scope_id && !strcmp(one->ifa_name, interface))
			MUST(getnameinfo(one->ifa_addr, sizeof *six, host, sizeof host, NULL, 0, NI_NUMERICHOST));
	}
	freeifaddrs(all);
	return host;
}

const uint8_t *pattern(void)
{
	static uint8_t bytes[255];
	for (size_t i = 0; i < sizeof bytes; i++)
		bytes[i] = i + 1;
	return bytes;
}

Param *with_data(int length)
{
	static Param param;
	param = (Param){ .private_data = pattern(), .private_data_len = length, .retry_count = 7, .rnr_retry_count = 7 };
	return &param;
}

int set_int(Id *id, int option, int value)
{
	return rdma_set_option(id, RDMA_OPTION_ID, option, &value, sizeof value);
}

int set_byte(Id *id, int option, uint8_t value)
{
	return rdma_set_option(id, RDMA_OPTION_ID, option, &value, sizeof value);
}

Id *new_id(const char *name, enum rdma_port_space space)
{
	Id *id;
	struct rdma_event_channel *channel = rdma_create_event_channel();
	MUST(!channel);
	MUST(rdma_create_id(channel, &id, (void *)name, space));
	return id;
}

Id *bound(const char *name, enum rdma_port_space space, const char *address, int port)
{
	Id *id = new_id(name, space);
	MUST(rdma_bind_addr(id, at(address, port)));
	return id;
}

Id *listening(enum rdma_port_space space, const char *address, int port)
{
	Id *id = bound("listener", space, address, port);
	MUST(rdma_listen(id, 0));
	return id;
}

void resolve_address(Id *id, const char *address, int port)
{
	MUST(rdma_resolve_addr(id, NULL, at(address, port), TIMEOUT_MS));
	expect(id, RDMA_CM_EVENT_ADDR_RESOLVED);
}

void resolve(Id *id, const char *address, int port)
{
	resolve_address(id, address, port);
	MUST(rdma_resolve_route(id, TIMEOUT_MS));
	expect(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

Id *routed(enum rdma_port_space space, const char *address, int port)
{
	Id *id = new_id("client", space);
	resolve(id, address, port);
	add_qp(id);
	return id;
}

Id *request(Id *listener)
{
	Id *id = event(listener);
	add_qp(id);
	return id;
}

struct pair requested(enum rdma_port_space space)
{
	struct pair pair = { .listener = listening(space, ipv4, PORT) };
	pair.client = routed(space, ipv4, PORT);
	MUST(rdma_connect(pair.client, with_data(0)));
	pair.server = expect(pair.listener, RDMA_CM_EVENT_CONNECT_REQUEST);
	add_qp(pair.server);
	return pair;
}

void finish_handshake(struct pair pair)
{
	MUST(rdma_accept(pair.server, with_data(0)));
	expect(pair.client, RDMA_CM_EVENT_ESTABLISHED);
	expect(pair.server, RDMA_CM_EVENT_ESTABLISHED);
}

struct pair established(void)
{
	struct pair pair = requested(RDMA_PS_TCP);
	finish_handshake(pair);
	return pair;
}
