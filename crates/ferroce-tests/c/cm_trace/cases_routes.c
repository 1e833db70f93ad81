/* Address and route resolution, and the timers and options that shape a path. */
#include "trace.h"

static void trace_resolution(Id *id, struct sockaddr *source, const char *destination)
{
	show_id(id);
	MUST(rdma_resolve_addr(id, source, at(destination, PORT), TIMEOUT_MS));
	event(id);
	show_id(id);
	MUST(rdma_resolve_route(id, TIMEOUT_MS));
	event(id);
	show_id(id);
	show_path(id);
}

CASE(route_ipv4) { trace_resolution(new_id("client", RDMA_PS_TCP), NULL, ipv4); }
CASE(route_ipv6) { trace_resolution(new_id("client", RDMA_PS_TCP), NULL, ipv6); }
CASE(route_datagram) { trace_resolution(new_id("client", RDMA_PS_UDP), NULL, ipv4); }
CASE(route_given_source) { trace_resolution(new_id("client", RDMA_PS_TCP), at(ipv4, OTHER_PORT), ipv4); }
CASE(route_bound_source) { trace_resolution(bound("client", RDMA_PS_TCP, ipv4, OTHER_PORT), NULL, ipv4); }
CASE(route_wildcard_source) { trace_resolution(bound("client", RDMA_PS_TCP, "0.0.0.0", OTHER_PORT), NULL, ipv4); }

/* Test hosts have no default route, so nothing is sent to these documentation addresses. */
CASE(route_missing)
{
	Id *id = new_id("client", RDMA_PS_TCP);
	CALL(rdma_resolve_addr(id, NULL, at("192.0.2.1", PORT), TIMEOUT_MS));
	pending(id);
	CALL(rdma_resolve_addr(id, NULL, at(ipv4, PORT), TIMEOUT_MS));
	event(id);
}

CASE(route_foreign_source)
{
	Id *id = new_id("client", RDMA_PS_TCP);
	CALL(rdma_resolve_addr(id, at("192.0.2.1", 0), at(ipv4, PORT), TIMEOUT_MS));
}

CASE(route_mixed_families)
{
	CALL(rdma_resolve_addr(new_id("client", RDMA_PS_TCP), at(ipv6, 0), at(ipv4, PORT), TIMEOUT_MS));
	CALL(rdma_resolve_addr(bound("client", RDMA_PS_TCP, ipv4, 0), NULL, at(ipv6, PORT), TIMEOUT_MS));
}

CASE(route_unknown_family)
{
	struct sockaddr_storage address = { .ss_family = AF_UNIX };
	CALL(rdma_resolve_addr(new_id("client", RDMA_PS_TCP), NULL, (struct sockaddr *)&address, TIMEOUT_MS));
}

CASE(route_zero_timeout)
{
	Id *id = new_id("client", RDMA_PS_TCP);
	resolve_address(id, ipv4, PORT);
	CALL(rdma_resolve_route(id, 0));
	CALL(rdma_resolve_route(id, TIMEOUT_MS));
	event(id);
}

CASE(route_loopback)
{
	Id *id = new_id("client", RDMA_PS_TCP);
	resolve_address(id, "127.0.0.1", PORT);
	CALL(rdma_resolve_route(id, TIMEOUT_MS));
}

static void connect_with_option(int option, uint8_t value)
{
	struct pair pair = { listening(RDMA_PS_TCP, ipv4, PORT), new_id("client", RDMA_PS_TCP), NULL };
	CALL(set_byte(pair.client, option, value));
	resolve(pair.client, ipv4, PORT);
	show_path(pair.client);
	add_qp(pair.client);
	MUST(rdma_connect(pair.client, with_data(0)));
	pair.server = request(pair.listener);
	show_path(pair.server);
	finish_handshake(pair);
	show_qp(pair.client);
	show_qp(pair.server);
}

CASE(option_tos) { connect_with_option(RDMA_OPTION_ID_TOS, 0x68); }
CASE(option_ack_timeout_short) { connect_with_option(RDMA_OPTION_ID_ACK_TIMEOUT, 10); }
CASE(option_ack_timeout_near_delay) { connect_with_option(RDMA_OPTION_ID_ACK_TIMEOUT, 14); }
CASE(option_ack_timeout_long) { connect_with_option(RDMA_OPTION_ID_ACK_TIMEOUT, 20); }
CASE(option_ack_timeout_zero) { connect_with_option(RDMA_OPTION_ID_ACK_TIMEOUT, 0); }

CASE(option_ack_timeout_passive)
{
	struct pair pair = requested(RDMA_PS_TCP);
	CALL(set_byte(pair.server, RDMA_OPTION_ID_ACK_TIMEOUT, 12));
	finish_handshake(pair);
	show_qp(pair.client);
	show_qp(pair.server);
}

CASE(option_ack_timeout_datagram)
{
	CALL(set_byte(new_id("id", RDMA_PS_UDP), RDMA_OPTION_ID_ACK_TIMEOUT, 14));
}

CASE(option_wrong_length)
{
	Id *id = new_id("id", RDMA_PS_TCP);
	CALL(set_int(id, RDMA_OPTION_ID_TOS, 0));
	CALL(set_int(id, RDMA_OPTION_ID_ACK_TIMEOUT, 14));
	CALL(set_byte(id, RDMA_OPTION_ID_REUSEADDR, 1));
	CALL(set_byte(id, RDMA_OPTION_ID_AFONLY, 1));
}

CASE(option_unknown)
{
	Id *id = new_id("id", RDMA_PS_TCP);
	int value = 1;
	CALL(set_int(id, 99, 1));
	CALL(rdma_set_option(id, 99, 0, &value, sizeof value));
	CALL(rdma_set_option(id, RDMA_OPTION_IB, 99, &value, sizeof value));
	CALL(rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &value, sizeof value));
}

CASE(option_by_state)
{
	Id *id = new_id("id", RDMA_PS_TCP);
	for (int step = 0; step < 3; step++) {
		CALL(set_int(id, RDMA_OPTION_ID_REUSEADDR, 0));
		CALL(set_int(id, RDMA_OPTION_ID_REUSEADDR, 1));
		CALL(set_int(id, RDMA_OPTION_ID_AFONLY, 1));
		CALL(set_byte(id, RDMA_OPTION_ID_TOS, 4));
		if (step == 0)
			CALL(rdma_bind_addr(id, at(ipv4, PORT)));
		if (step == 1)
			CALL(rdma_listen(id, 0));
	}
}
