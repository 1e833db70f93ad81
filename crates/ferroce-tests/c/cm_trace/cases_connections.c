/* Establishing and ending connections whose QPs belong to their ids. */
#include "trace.h"

static void trace_connection(enum rdma_port_space space, const char *listen_at, const char *address)
{
	Id *listener = listening(space, listen_at, PORT), *client = routed(space, address, PORT);
	show_qp(client);
	MUST(rdma_connect(client, with_data(0)));
	Id *server = request(listener);
	show_id(server);
	show_path(server);
	show_qp(server);
	FACT(rdma_get_dst_port(server) == rdma_get_src_port(client));
	FACT(server->verbs == client->verbs);
	MUST(rdma_accept(server, with_data(0)));
	show_state(server);
	await_event(client->channel);
	show_state(client);
	event(client);
	event(server);
	show_id(client);
	show_qp(client);
	show_qp(server);
}

CASE(connect_ipv4) { trace_connection(RDMA_PS_TCP, ipv4, ipv4); }
CASE(connect_ipv6) { trace_connection(RDMA_PS_TCP, ipv6, ipv6); }
CASE(connect_ib_space) { trace_connection(RDMA_PS_IB, ipv4, ipv4); }
CASE(connect_wildcard_listener) { trace_connection(RDMA_PS_TCP, "0.0.0.0", ipv4); }
CASE(connect_dual_stack_listener) { trace_connection(RDMA_PS_TCP, "::", ipv4); }

CASE(connect_carries_data)
{
	struct pair pair = established();
	transfer(pair.client->qp, pair.server->qp, NULL);
	transfer(pair.server->qp, pair.client->qp, NULL);
}

static void negotiate(Param *asked, Param *granted)
{
	Id *listener = listening(RDMA_PS_TCP, ipv4, PORT), *client = routed(RDMA_PS_TCP, ipv4, PORT);
	MUST(rdma_connect(client, asked));
	Id *server = request(listener);
	MUST(rdma_accept(server, granted));
	event(client);
	event(server);
	show_qp(client);
	show_qp(server);
}

/* Powers of two only: Soft-RoCE rounds a QP's depths up to one. */
#define DEPTHS(responder, initiator) &(Param){ .responder_resources = responder, .initiator_depth = initiator }

CASE(connect_null_parameters) { negotiate(NULL, NULL); }
CASE(connect_depths_swap) { negotiate(DEPTHS(2, 8), DEPTHS(8, 2)); }
CASE(connect_depths_lowered) { negotiate(DEPTHS(8, 8), DEPTHS(1, 4)); }
CASE(connect_depths_raised) { negotiate(DEPTHS(1, 2), DEPTHS(8, 4)); }
CASE(connect_depths_default_accept) { negotiate(DEPTHS(2, 4), NULL); }
CASE(connect_depths_maximum) { negotiate(DEPTHS(0xff, 0xff), DEPTHS(0xff, 0xff)); }
CASE(connect_depths_one_way) { negotiate(DEPTHS(0, 4), DEPTHS(4, 0)); }
CASE(connect_retries) { negotiate(&(Param){ .retry_count = 3, .rnr_retry_count = 2 }, &(Param){ .retry_count = 6, .rnr_retry_count = 5 }); }
CASE(connect_retries_capped) { negotiate(&(Param){ .retry_count = 8, .rnr_retry_count = 200 }, &(Param){ .rnr_retry_count = 9 }); }
CASE(connect_flow_control) { negotiate(&(Param){ .flow_control = 1 }, &(Param){ .flow_control = 1 }); }

CASE(connect_depths_excessive)
{
	Id *listener = listening(RDMA_PS_TCP, ipv4, PORT), *client = routed(RDMA_PS_TCP, ipv4, PORT);
	CALL(rdma_connect(client, DEPTHS(254, 1)));
	CALL(rdma_connect(client, DEPTHS(1, 254)));
	CALL(rdma_connect(client, DEPTHS(1, 1)));
	Id *server = request(listener);
	CALL(rdma_accept(server, DEPTHS(254, 1)));
	CALL(rdma_accept(server, DEPTHS(1, 1)));
	event(client);
}

CASE(connect_sequence_numbers_agree)
{
	struct pair pair = established();
	struct ibv_qp_attr client, server;
	struct ibv_qp_init_attr ignored;
	MUST(ibv_query_qp(pair.client->qp, &client, IBV_QP_SQ_PSN | IBV_QP_RQ_PSN, &ignored));
	MUST(ibv_query_qp(pair.server->qp, &server, IBV_QP_SQ_PSN | IBV_QP_RQ_PSN, &ignored));
	FACT(client.sq_psn == server.rq_psn);
	FACT(server.sq_psn == client.rq_psn);
}

CASE(connect_waits_for_the_client_to_read)
{
	struct pair pair = requested(RDMA_PS_TCP);
	MUST(rdma_accept(pair.server, with_data(0)));
	pending(pair.server);
	event(pair.client);
	event(pair.server);
}

/* Long enough for the request to be sent again, and answered with an MRA. */
CASE(connect_slow_accept)
{
	struct pair pair = requested(RDMA_PS_TCP);
	sleep(5);
	pending(pair.listener);
	pending(pair.client);
	finish_handshake(pair);
	transfer(pair.client->qp, pair.server->qp, NULL);
}

CASE(connect_shared_receive_queue)
{
	struct pair pair = { listening(RDMA_PS_TCP, ipv4, PORT), new_id("client", RDMA_PS_TCP), NULL };
	resolve(pair.client, ipv4, PORT);
	CALL(rdma_create_srq(pair.client, NULL, &(struct ibv_srq_init_attr){ .attr = { 4, 1, 0 } }));
	add_qp(pair.client);
	FACT(pair.client->qp->srq == pair.client->srq);
	MUST(rdma_connect(pair.client, with_data(0)));
	pair.server = request(pair.listener);
	finish_handshake(pair);
	transfer(pair.server->qp, pair.client->qp, NULL);
}

CASE(connect_second_qp)
{
	Id *id = routed(RDMA_PS_TCP, ipv4, PORT);
	FACT(id->pd && id->send_cq && id->recv_cq && id->send_cq_channel && id->recv_cq_channel);
	CALL(rdma_create_qp(id, NULL, qp_wishes(IBV_QPT_RC)));
	rdma_destroy_qp(id);
	FACT(id->qp || id->send_cq || id->recv_cq);
	CALL(rdma_create_qp(id, NULL, qp_wishes(IBV_QPT_RC)));
}

static void disconnect(Id *first, Id *second)
{
	post_receive(first->qp);
	post_receive(second->qp);
	CALL(rdma_disconnect(first));
	show_state(first);
	completion("first's receive", first->recv_cq);
	event(second);
	show_state(second);
	no_completion("second's receive", second->recv_cq);
	pending(first);
	CALL(rdma_disconnect(second));
	show_state(second);
	completion("second's receive", second->recv_cq);
	event(first);
	event(first);
	event(second);
	pending(first);
	pending(second);
}

CASE(disconnect_by_client)
{
	struct pair pair = established();
	disconnect(pair.client, pair.server);
}

CASE(disconnect_by_server)
{
	struct pair pair = established();
	disconnect(pair.server, pair.client);
}

CASE(disconnect_by_both)
{
	struct pair pair = established();
	CALL(rdma_disconnect(pair.client));
	CALL(rdma_disconnect(pair.server));
	event(pair.client);
	event(pair.server);
	/* If the two DREQs crossed, each side still owes a DREP, and timewait waits for that. */
	CALL(rdma_disconnect(pair.client));
	CALL(rdma_disconnect(pair.server));
	event(pair.client);
	event(pair.server);
}

CASE(disconnect_again)
{
	struct pair pair = established();
	CALL(rdma_disconnect(pair.client));
	CALL(rdma_disconnect(pair.client));
	event(pair.server);
	CALL(rdma_disconnect(pair.server));
	CALL(rdma_disconnect(pair.server));
	event(pair.client);
	event(pair.client);
	CALL(rdma_disconnect(pair.client));
	CALL(rdma_connect(pair.client, with_data(0)));
	pending(pair.client);
}

CASE(disconnect_before_accept)
{
	struct pair pair = requested(RDMA_PS_TCP);
	CALL(rdma_disconnect(pair.client));
	show_state(pair.client);
	CALL(rdma_disconnect(pair.server));
	pending(pair.client);
	pending(pair.server);
}

CASE(disconnect_datagram)
{
	struct pair pair = requested(RDMA_PS_UDP);
	MUST(rdma_accept(pair.server, with_data(0)));
	expect(pair.client, RDMA_CM_EVENT_ESTABLISHED);
	CALL(rdma_disconnect(pair.client));
	show_state(pair.client);
	pending(pair.client);
	pending(pair.server);
}
