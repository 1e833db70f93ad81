/* Connections whose QPs the program drives itself, and enhanced connection establishment. */
#include "trace.h"

struct own { Id *listener, *client, *server; struct ibv_qp *client_qp, *server_qp; };

static void show_all_attributes(Id *id)
{
	show_qp_attributes(id, IBV_QPS_INIT);
	show_qp_attributes(id, IBV_QPS_RTR);
	show_qp_attributes(id, IBV_QPS_RTS);
}

static void bring_up(Id *id, struct ibv_qp *qp)
{
	MUST(move_qp(id, qp, IBV_QPS_INIT));
	MUST(move_qp(id, qp, IBV_QPS_RTR));
	MUST(move_qp(id, qp, IBV_QPS_RTS));
}

static struct own prepare(void)
{
	struct own own = { .listener = listening(RDMA_PS_TCP, ipv4, PORT), .client = new_id("client", RDMA_PS_TCP) };
	resolve(own.client, ipv4, PORT);
	own.client_qp = own_qp(own.client);
	return own;
}

static Param *parameters(struct ibv_qp *qp)
{
	Param *param = with_data(4);
	param->qp_num = qp->qp_num;
	param->responder_resources = param->initiator_depth = 2;
	return param;
}

static void ask(struct own *own)
{
	MUST(rdma_connect(own->client, parameters(own->client_qp)));
	own->server = event(own->listener);
	own->server_qp = own_qp(own->server);
}

static void answer(struct own *own)
{
	bring_up(own->server, own->server_qp);
	MUST(rdma_accept(own->server, parameters(own->server_qp)));
	event(own->client);
}

static struct own responded(void)
{
	struct own own = prepare();
	ask(&own);
	answer(&own);
	return own;
}

CASE(own_qp_attributes_at_each_step)
{
	struct own own = prepare();
	show_qp_attributes(own.client, IBV_QPS_INIT);
	ask(&own);
	show_all_attributes(own.server);
	answer(&own);
	show_all_attributes(own.client);
	show_qp_attributes(own.client, IBV_QPS_ERR);
}

CASE(own_qp_attributes_too_early)
{
	Id *id = new_id("id", RDMA_PS_TCP);
	show_qp_attributes(id, IBV_QPS_INIT);
	resolve_address(id, ipv4, PORT);
	show_qp_attributes(id, IBV_QPS_INIT);
}

CASE(own_qp_establish)
{
	struct own own = responded();
	pending(own.server);
	bring_up(own.client, own.client_qp);
	CALL(rdma_establish(own.client));
	event(own.server);
	pending(own.client);
	transfer(own.client_qp, own.server_qp, NULL);
	CALL(rdma_disconnect(own.client));
	event(own.server);
	VALUE(own.client_qp->state);
}

CASE(own_qp_establish_with_bound_qp)
{
	CALL(rdma_establish(established().client));
}

CASE(own_qp_data_before_established)
{
	struct own own = responded();
	bring_up(own.client, own.client_qp);
	transfer(own.client_qp, own.server_qp, NULL);
	pending(own.server);
}

CASE(own_qp_notify)
{
	struct own own = responded();
	CALL(rdma_notify(own.server, IBV_EVENT_QP_FATAL));
	CALL(rdma_notify(own.client, IBV_EVENT_COMM_EST));
	pending(own.client);
}

CASE(own_qp_notify_stands_in_for_rtu)
{
	struct own own = responded();
	CALL(rdma_notify(own.server, IBV_EVENT_COMM_EST));
	event(own.server);
	CALL(rdma_notify(own.server, IBV_EVENT_COMM_EST));
	CALL(rdma_establish(own.client));
	pending(own.server);
}

CASE(own_qp_client_rejects_reply)
{
	struct own own = responded();
	CALL(rdma_reject(own.client, pattern(), 9));
	event(own.server);
}

CASE(own_qp_server_destroyed_after_reply)
{
	struct own own = responded();
	CALL(rdma_destroy_id(own.server));
	event(own.client);
	CALL(rdma_establish(own.client));
}

CASE(own_qp_srq_flag)
{
	struct own own = prepare();
	MUST(rdma_connect(own.client, &(Param){ .qp_num = 0x1234, .srq = 1 }));
	own.server = event(own.listener);
	MUST(rdma_accept(own.server, &(Param){ .qp_num = 0x5678, .srq = 1 }));
	event(own.client);
}

static void show_remote_ece(Id *id)
{
	struct ibv_ece ece = { 0 };
	if (!CALL(rdma_get_remote_ece(id, &ece)))
		say("%s: remote ECE vendor=%#x options=%#x", (char *)id->context, ece.vendor_id, ece.options);
}

static void exchange_ece(uint32_t client_vendor, uint32_t server_vendor)
{
	struct own own = prepare();
	if (client_vendor)
		CALL(rdma_set_local_ece(own.client, &(struct ibv_ece){ client_vendor, 0x11223344, 0 }));
	ask(&own);
	show_remote_ece(own.server);
	if (server_vendor)
		CALL(rdma_set_local_ece(own.server, &(struct ibv_ece){ server_vendor, 0x55, 0 }));
	answer(&own);
	show_remote_ece(own.client);
}

CASE(ece_absent) { exchange_ece(0, 0); }
CASE(ece_agreed) { exchange_ece(0xabcdef, 0xabcdef); }
CASE(ece_client_only) { exchange_ece(0xabcdef, 0); }
CASE(ece_other_vendor) { exchange_ece(0xabcdef, 0x123456); }

CASE(ece_refused)
{
	Id *bare = new_id("bare", RDMA_PS_TCP), *with_qp = routed(RDMA_PS_TCP, ipv4, PORT);
	CALL(rdma_set_local_ece(bare, &(struct ibv_ece){ 0, 1, 0 }));
	CALL(rdma_set_local_ece(bare, &(struct ibv_ece){ 1, 1, 1 }));
	CALL(rdma_set_local_ece(with_qp, &(struct ibv_ece){ 1, 1, 0 }));
	show_remote_ece(with_qp);
}
