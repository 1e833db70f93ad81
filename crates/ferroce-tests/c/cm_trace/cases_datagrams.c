/* UD ids: service ID resolution and multicast. */
#include "trace.h"

#define GROUP "239.1.2.3"

static struct rdma_ud_param destination_from_event(Id *id)
{
	struct rdma_cm_event *next = take_event(id);
	struct rdma_ud_param destination = next->param.ud;
	MUST(rdma_ack_cm_event(next));
	return destination;
}

static void resolve_service(const char *listen_at, const char *address)
{
	Id *listener = listening(RDMA_PS_UDP, listen_at, PORT), *client = routed(RDMA_PS_UDP, address, PORT);
	show_qp(client);
	MUST(rdma_connect(client, with_data(8)));
	Id *server = request(listener);
	show_id(server);
	show_qp(server);
	CALL(rdma_accept(server, with_data(8)));
	struct rdma_ud_param destination = destination_from_event(client);
	pending(server);
	transfer(client->qp, server->qp, &destination);
}

CASE(sidr_ipv4) { resolve_service(ipv4, ipv4); }
CASE(sidr_ipv6) { resolve_service(ipv6, ipv6); }
CASE(sidr_wildcard_listener) { resolve_service("0.0.0.0", ipv4); }

CASE(sidr_without_qps)
{
	Id *listener = listening(RDMA_PS_UDP, ipv4, PORT), *client = new_id("client", RDMA_PS_UDP);
	resolve(client, ipv4, PORT);
	MUST(rdma_connect(client, with_data(0)));
	CALL(rdma_accept(event(listener), &(Param){ .qp_num = 0x4321 }));
	event(client);
}

CASE(sidr_qp_attributes)
{
	Id *id = new_id("client", RDMA_PS_UDP);
	resolve(id, ipv4, PORT);
	show_qp_attributes(id, IBV_QPS_INIT);
}

CASE(sidr_answered_twice)
{
	struct pair pair = requested(RDMA_PS_UDP);
	CALL(rdma_accept(pair.server, with_data(0)));
	event(pair.client);
	CALL(rdma_accept(pair.server, with_data(0)));
	CALL(rdma_reject(pair.server, NULL, 0));
	CALL(rdma_connect(pair.client, with_data(0)));
	pending(pair.client);
}

CASE(sidr_wrong_qkey_is_dropped)
{
	struct pair pair = requested(RDMA_PS_UDP);
	MUST(rdma_accept(pair.server, with_data(0)));
	struct rdma_ud_param destination = destination_from_event(pair.client);
	destination.qkey++;
	post_receive(pair.server->qp);
	post_send(pair.client->qp, &destination);
	completion("send", pair.client->send_cq);
	no_completion("receive", pair.server->recv_cq);
}

CASE(sidr_ipoib_space_on_ethernet)
{
	Id *id = new_id("id", RDMA_PS_IPOIB);
	CALL(rdma_bind_addr(id, at(ipv4, PORT)));
	show_qp_attributes(id, IBV_QPS_INIT);
}

static Id *datagram_id(const char *name)
{
	Id *id = bound(name, RDMA_PS_UDP, ipv4, 0);
	add_qp(id);
	return id;
}

static int join(Id *id, uint32_t flags)
{
	struct rdma_cm_join_mc_attr_ex attr = {
		RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS, flags, at(GROUP, 0)
	};
	return rdma_join_multicast_ex(id, &attr, "group");
}

CASE(multicast_join_and_leave)
{
	Id *id = datagram_id("member");
	CALL(rdma_join_multicast(id, at(GROUP, 0), "group"));
	event(id);
	CALL(rdma_leave_multicast(id, at(GROUP, 0)));
	CALL(rdma_leave_multicast(id, at(GROUP, 0)));
	CALL(rdma_join_multicast(id, at(GROUP, 0), NULL));
	event(id);
}

CASE(multicast_send_only)
{
	Id *id = datagram_id("sender");
	CALL(join(id, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER));
	event(id);
	CALL(rdma_leave_multicast(id, at(GROUP, 0)));
}

CASE(multicast_bad_flags)
{
	Id *id = datagram_id("member");
	CALL(join(id, RDMA_MC_JOIN_FLAG_RESERVED));
	CALL(rdma_join_multicast_ex(id, &(struct rdma_cm_join_mc_attr_ex){ 0 }, NULL));
}

CASE(multicast_without_qp)
{
	Id *id = bound("member", RDMA_PS_UDP, ipv4, 0);
	CALL(join(id, RDMA_MC_JOIN_FLAG_FULLMEMBER));
	event(id);
}

CASE(multicast_after_resolving_the_group)
{
	Id *id = new_id("member", RDMA_PS_UDP);
	CALL(rdma_resolve_addr(id, at(ipv4, 0), at(GROUP, 0), TIMEOUT_MS));
	event(id);
	CALL(join(id, RDMA_MC_JOIN_FLAG_FULLMEMBER));
	event(id);
}

CASE(multicast_needs_a_device_and_datagrams)
{
	CALL(join(new_id("idle", RDMA_PS_UDP), 0));
	CALL(join(bound("wildcard", RDMA_PS_UDP, "0.0.0.0", 0), 0));
	CALL(join(bound("connected", RDMA_PS_TCP, ipv4, 0), 0));
	CALL(join(listening(RDMA_PS_UDP, ipv4, PORT), 0));
	CALL(join(routed(RDMA_PS_UDP, ipv4, PORT), 0));
}

CASE(multicast_wildcard_group)
{
	CALL(rdma_join_multicast(datagram_id("member"), at("0.0.0.0", 0), NULL));
}

CASE(multicast_ipv6_group)
{
	CALL(rdma_join_multicast(bound("member", RDMA_PS_UDP, ipv6, 0), at("ff0e::1:2", 0), NULL));
}

CASE(multicast_leave_discards_the_event)
{
	Id *id = bound("member", RDMA_PS_UDP, ipv4, 0);
	MUST(join(id, RDMA_MC_JOIN_FLAG_FULLMEMBER));
	await_event(id->channel);
	CALL(rdma_leave_multicast(id, at(GROUP, 0)));
	pending(id);
}

CASE(multicast_attaches_the_qp)
{
	Id *id = datagram_id("member");
	MUST(join(id, RDMA_MC_JOIN_FLAG_FULLMEMBER));
	struct rdma_ud_param group = destination_from_event(id);
	CALL(ibv_detach_mcast(id->qp, &group.ah_attr.grh.dgid, group.ah_attr.dlid));
	CALL(ibv_detach_mcast(id->qp, &group.ah_attr.grh.dgid, group.ah_attr.dlid));
}

CASE(multicast_synchronous)
{
	Id *id;
	MUST(rdma_create_id(NULL, &id, "member", RDMA_PS_UDP));
	MUST(rdma_bind_addr(id, at(ipv4, 0)));
	CALL(join(id, RDMA_MC_JOIN_FLAG_FULLMEMBER));
	show_event(id->event);
}
