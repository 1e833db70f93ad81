/* Every call in the states that do not allow it. Afterwards the id must still work. */
#include "trace.h"

enum { BIND = 1, LISTEN = 2, ADDRESS = 4, ROUTE = 8, CONNECT = 16, ANSWER = 32, END = 64 };

static void call_all_but(Id *id, int skipped)
{
	Param *param = &(Param){ .qp_num = 0x1234 };
	if (!(skipped & BIND))
		CALL(rdma_bind_addr(id, at(ipv4, OTHER_PORT)));
	if (!(skipped & LISTEN))
		CALL(rdma_listen(id, 0));
	if (!(skipped & ADDRESS))
		CALL(rdma_resolve_addr(id, NULL, at(ipv4, PORT), TIMEOUT_MS));
	if (!(skipped & ROUTE))
		CALL(rdma_resolve_route(id, TIMEOUT_MS));
	if (!(skipped & CONNECT))
		CALL(rdma_connect(id, param));
	if (!(skipped & ANSWER)) {
		CALL(rdma_accept(id, param));
		CALL(rdma_reject(id, NULL, 0));
	}
	if (!(skipped & END))
		CALL(rdma_disconnect(id));
	CALL(rdma_notify(id, IBV_EVENT_COMM_EST));
}

CASE(state_idle)
{
	Id *id = new_id("id", RDMA_PS_TCP);
	CALL(rdma_reject(id, NULL, 0));
	CALL(rdma_notify(id, IBV_EVENT_COMM_EST));
	CALL(rdma_bind_addr(id, at(ipv4, PORT)));
}

CASE(state_without_device)
{
	call_all_but(new_id("id", RDMA_PS_TCP), BIND | LISTEN | ADDRESS);
}

CASE(state_bound)
{
	Id *id = bound("id", RDMA_PS_TCP, ipv4, PORT);
	call_all_but(id, LISTEN | ADDRESS);
	CALL(rdma_listen(id, 0));
}

CASE(state_listening)
{
	Id *id = listening(RDMA_PS_TCP, ipv4, PORT);
	call_all_but(id, 0);
	MUST(rdma_connect(routed(RDMA_PS_TCP, ipv4, PORT), with_data(0)));
	event(id);
}

CASE(state_address_resolved)
{
	Id *id = new_id("id", RDMA_PS_TCP);
	resolve_address(id, ipv4, PORT);
	call_all_but(id, ROUTE);
	CALL(rdma_resolve_route(id, TIMEOUT_MS));
	event(id);
}

CASE(state_route_resolved)
{
	Id *id = new_id("id", RDMA_PS_TCP);
	resolve(id, ipv4, PORT);
	call_all_but(id, CONNECT);
	CALL(rdma_establish(id));
	CALL(rdma_connect(id, &(Param){ .qp_num = 0x1234 }));
	event(id);
}

CASE(state_connecting)
{
	struct pair pair = requested(RDMA_PS_TCP);
	call_all_but(pair.client, ANSWER | END);
	finish_handshake(pair);
}

CASE(state_requested)
{
	struct pair pair = requested(RDMA_PS_TCP);
	call_all_but(pair.server, ANSWER | END);
	finish_handshake(pair);
}

CASE(state_established)
{
	struct pair pair = established();
	call_all_but(pair.client, ANSWER | END);
	call_all_but(pair.server, ANSWER | END);
	CALL(rdma_reject(pair.server, NULL, 0));
	CALL(rdma_reject(pair.client, NULL, 0));
	transfer(pair.client->qp, pair.server->qp, NULL);
}

CASE(state_accept_twice)
{
	struct pair pair = established();
	CALL(rdma_accept(pair.server, with_data(0)));
	pending(pair.client);
}

CASE(state_disconnected)
{
	struct pair pair = established();
	MUST(rdma_disconnect(pair.client));
	MUST(rdma_disconnect(expect(pair.server, RDMA_CM_EVENT_DISCONNECTED)));
	expect(pair.client, RDMA_CM_EVENT_DISCONNECTED);
	call_all_but(pair.client, 0);
}

CASE(state_qp_needs_a_device)
{
	CALL(rdma_create_qp(bound("id", RDMA_PS_TCP, ipv4, 0), NULL, qp_wishes(IBV_QPT_RC)));
	Id *routed_id = routed(RDMA_PS_TCP, ipv4, PORT);
	CALL(rdma_create_qp(new_id("idle", RDMA_PS_TCP), routed_id->pd, qp_wishes(IBV_QPT_RC)));
}

CASE(state_port_spaces)
{
	static const int spaces[] = { 0, 0x0001, 0x0002, 0x0106, 0x0111, 0x013f, 0x0183, 0x0184, 0xffff };
	struct rdma_event_channel *channel = rdma_create_event_channel();
	for (size_t i = 0; i < sizeof spaces / sizeof *spaces; i++) {
		Id *id;
		if (rdma_create_id(channel, &id, NULL, spaces[i]))
			say("space %#x: %s", spaces[i], strerrorname_np(errno));
		else
			say("space %#x: QP type %d", spaces[i], id->qp_type);
	}
}
