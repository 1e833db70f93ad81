/* Refusals, backlogs, and ids destroyed in the middle of a handshake. */
#include "trace.h"

static Id *connecting(enum rdma_port_space space, const char *address, int port)
{
	Id *client = routed(space, address, port);
	MUST(rdma_connect(client, with_data(0)));
	return client;
}

static void destroy(Id *id)
{
	if (id->qp)
		rdma_destroy_qp(id);
	CALL(rdma_destroy_id(id));
}

CASE(reject_no_listener)
{
	Id *client = connecting(RDMA_PS_TCP, ipv4, PORT);
	event(client);
	show_state(client);
	CALL(rdma_connect(client, with_data(0)));
	CALL(rdma_disconnect(client));
	pending(client);
	destroy(client);
}

CASE(reject_no_listener_sidr) { event(connecting(RDMA_PS_UDP, ipv4, PORT)); }

CASE(reject_bound_but_not_listening)
{
	bound("idle", RDMA_PS_TCP, ipv4, PORT);
	event(connecting(RDMA_PS_TCP, ipv4, PORT));
}

CASE(reject_other_port_space)
{
	listening(RDMA_PS_TCP, ipv4, PORT);
	event(connecting(RDMA_PS_IB, ipv4, PORT));
	event(connecting(RDMA_PS_UDP, ipv4, PORT));
}

CASE(reject_other_address)
{
	Id *listener = listening(RDMA_PS_TCP, ipv6, PORT);
	event(connecting(RDMA_PS_TCP, ipv4, PORT));
	pending(listener);
}

CASE(reject_other_address_sidr)
{
	listening(RDMA_PS_UDP, ipv6, PORT);
	event(connecting(RDMA_PS_UDP, ipv4, PORT));
}

CASE(reject_by_server)
{
	struct pair pair = requested(RDMA_PS_TCP);
	CALL(rdma_reject(pair.server, NULL, 0));
	event(pair.client);
	show_state(pair.client);
	show_state(pair.server);
	CALL(rdma_reject(pair.server, NULL, 0));
	CALL(rdma_accept(pair.server, with_data(0)));
	pending(pair.server);
}

CASE(reject_with_ece_reason)
{
	struct pair pair = requested(RDMA_PS_TCP);
	CALL(rdma_reject_ece(pair.server, pattern(), 5));
	event(pair.client);
}

CASE(reject_has_no_timewait_event)
{
	struct pair pair = requested(RDMA_PS_TCP);
	MUST(rdma_reject(pair.server, NULL, 0));
	event(pair.client);
	usleep(700 * 1000);
	pending(pair.client);
	pending(pair.server);
}

CASE(reject_after_accept)
{
	struct pair pair = requested(RDMA_PS_TCP);
	MUST(rdma_accept(pair.server, with_data(0)));
	await_event(pair.client->channel);
	CALL(rdma_reject(pair.server, pattern(), 2));
	settle();
	event(pair.client);
	pending(pair.server);
}

CASE(reject_stale_qp_number)
{
	struct pair pair = established();
	Id *second = new_id("second", RDMA_PS_TCP);
	resolve(second, ipv4, PORT);
	MUST(rdma_connect(second, &(Param){ .qp_num = pair.client->qp->qp_num }));
	event(second);
	event(pair.client);
}

static Id *listener_with_backlog(enum rdma_port_space space, int backlog)
{
	Id *listener = bound("listener", space, ipv4, PORT);
	MUST(rdma_listen(listener, backlog));
	return listener;
}

CASE(backlog_full_is_silent)
{
	Id *listener = listener_with_backlog(RDMA_PS_TCP, 1);
	connecting(RDMA_PS_TCP, ipv4, PORT);
	Id *second = connecting(RDMA_PS_TCP, ipv4, PORT);
	pending(second);
	event(listener);
	event(listener);
}

CASE(backlog_full_sidr)
{
	Id *listener = listener_with_backlog(RDMA_PS_UDP, 1);
	connecting(RDMA_PS_UDP, ipv4, PORT);
	await_event(listener->channel);
	event(connecting(RDMA_PS_UDP, ipv4, PORT));
}

CASE(backlog_counts_unread_requests)
{
	Id *listener = listener_with_backlog(RDMA_PS_TCP, 1);
	for (int i = 0; i < 3; i++) {
		connecting(RDMA_PS_TCP, ipv4, PORT);
		pending(listener);
	}
}

CASE(backlog_zero_is_large)
{
	Id *listener = listener_with_backlog(RDMA_PS_TCP, 0);
	for (int i = 0; i < 4; i++)
		connecting(RDMA_PS_TCP, ipv4, PORT);
	pending(listener);
}

CASE(destroy_client_before_accept)
{
	struct pair pair = requested(RDMA_PS_TCP);
	destroy(pair.client);
	pending(pair.server);
	CALL(rdma_accept(pair.server, with_data(0)));
	destroy(pair.server);
}

CASE(destroy_client_after_reply)
{
	struct pair pair = requested(RDMA_PS_TCP);
	MUST(rdma_accept(pair.server, with_data(0)));
	await_event(pair.client->channel);
	destroy(pair.client);
	event(pair.server);
	show_state(pair.server);
}

CASE(destroy_server_before_accept)
{
	struct pair pair = requested(RDMA_PS_TCP);
	destroy(pair.server);
	event(pair.client);
}

CASE(destroy_server_before_accept_sidr)
{
	struct pair pair = requested(RDMA_PS_UDP);
	destroy(pair.server);
	event(pair.client);
}

CASE(destroy_established_client)
{
	struct pair pair = established();
	destroy(pair.client);
	event(pair.server);
	show_state(pair.server);
	pending(pair.server);
}

CASE(destroy_established_server)
{
	struct pair pair = established();
	destroy(pair.server);
	event(pair.client);
	CALL(rdma_disconnect(pair.client));
	event(pair.client);
}

CASE(destroy_answers_disconnect)
{
	struct pair pair = established();
	MUST(rdma_disconnect(pair.client));
	event(pair.server);
	destroy(pair.server);
	event(pair.client);
}

CASE(destroy_listener_with_unread_request)
{
	Id *listener = listening(RDMA_PS_TCP, ipv4, PORT), *client = connecting(RDMA_PS_TCP, ipv4, PORT);
	await_event(listener->channel);
	destroy(listener);
	event(client);
	event(connecting(RDMA_PS_TCP, ipv4, PORT));
}

CASE(destroy_listener_spares_its_children)
{
	struct pair pair = requested(RDMA_PS_TCP);
	destroy(pair.listener);
	finish_handshake(pair);
	transfer(pair.client->qp, pair.server->qp, NULL);
}
