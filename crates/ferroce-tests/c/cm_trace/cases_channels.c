/* Event channels, acknowledgements, migration, synchronous ids and endpoints. */
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>

#include "trace.h"

static bool has_event(struct rdma_event_channel *channel)
{
	return poll(&(struct pollfd){ .fd = channel->fd, .events = POLLIN }, 1, 0) == 1;
}

static Id *with_unread_event(const char *name, struct rdma_event_channel *channel)
{
	Id *id;
	MUST(rdma_create_id(channel, &id, (void *)name, RDMA_PS_TCP));
	MUST(rdma_resolve_addr(id, NULL, at(ipv4, PORT), TIMEOUT_MS));
	await_event(channel);
	settle();
	return id;
}

CASE(channel_non_blocking)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_event *next;
	FACT(fcntl(channel->fd, F_GETFL) & O_NONBLOCK);
	FACT(fcntl(channel->fd, F_GETFD) & FD_CLOEXEC);
	MUST(fcntl(channel->fd, F_SETFL, O_NONBLOCK));
	CALL(rdma_get_cm_event(channel, &next));
	event(with_unread_event("id", channel));
	FACT(has_event(channel));
	CALL(rdma_get_cm_event(channel, &next));
	CALL(rdma_get_cm_event(channel, NULL));
	CALL(rdma_ack_cm_event(NULL));
}

CASE(channel_keeps_order)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	with_unread_event("first", channel);
	with_unread_event("second", channel);
	pending(with_unread_event("third", channel));
}

CASE(channel_forgets_destroyed_ids)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	Id *first = with_unread_event("first", channel), *second = with_unread_event("second", channel);
	CALL(rdma_destroy_id(first));
	pending(second);
	CALL(rdma_destroy_id(with_unread_event("third", channel)));
	FACT(has_event(channel));
}

CASE(channel_event_names)
{
	for (int type = 0; type <= RDMA_CM_EVENT_TIMEWAIT_EXIT; type++)
		say("%s", rdma_event_str(type));
	say("%s", rdma_event_str(99));
}

static _Atomic bool acknowledged;

static void *acknowledge_later(void *held)
{
	usleep(200 * 1000);
	acknowledged = true;
	MUST(rdma_ack_cm_event(held));
	return NULL;
}

static void hold_event(Id *id)
{
	pthread_t thread;
	MUST(pthread_create(&thread, NULL, acknowledge_later, take_event(id)));
}

CASE(channel_destroy_waits_for_ack)
{
	Id *id = with_unread_event("id", rdma_create_event_channel());
	hold_event(id);
	CALL(rdma_destroy_id(id));
	FACT(acknowledged);
}

CASE(channel_request_holds_the_listener)
{
	Id *listener = listening(RDMA_PS_TCP, ipv4, PORT);
	MUST(rdma_connect(routed(RDMA_PS_TCP, ipv4, PORT), with_data(0)));
	hold_event(listener);
	CALL(rdma_destroy_id(listener));
	FACT(acknowledged);
}

CASE(channel_request_does_not_hold_its_id)
{
	Id *listener = listening(RDMA_PS_TCP, ipv4, PORT), *client = routed(RDMA_PS_TCP, ipv4, PORT);
	MUST(rdma_connect(client, with_data(0)));
	struct rdma_cm_event *held = take_event(listener);
	CALL(rdma_destroy_id(held->id));
	CALL(rdma_ack_cm_event(held));
	event(client);
}

CASE(migrate_moves_unread_events)
{
	struct pair pair = established();
	struct rdma_event_channel *new = rdma_create_event_channel();
	Id *left = with_unread_event("left", pair.client->channel);
	MUST(rdma_disconnect(pair.client));
	MUST(rdma_disconnect(expect(pair.server, RDMA_CM_EVENT_DISCONNECTED)));
	expect(pair.server, RDMA_CM_EVENT_TIMEWAIT_EXIT);
	CALL(rdma_migrate_id(pair.client, new));
	FACT(pair.client->channel == new);
	event(pair.client);
	event(pair.client);
	pending(left);
}

CASE(migrate_waits_for_ack)
{
	Id *id = with_unread_event("id", rdma_create_event_channel());
	hold_event(id);
	CALL(rdma_migrate_id(id, rdma_create_event_channel()));
	FACT(acknowledged);
}

CASE(migrate_accepted_id)
{
	struct pair pair = requested(RDMA_PS_TCP);
	CALL(rdma_migrate_id(pair.server, rdma_create_event_channel()));
	finish_handshake(pair);
	MUST(rdma_disconnect(pair.client));
	event(pair.server);
	pending(pair.listener);
}

CASE(migrate_listener)
{
	Id *listener = listening(RDMA_PS_TCP, ipv4, PORT);
	CALL(rdma_migrate_id(listener, rdma_create_event_channel()));
	MUST(rdma_connect(routed(RDMA_PS_TCP, ipv4, PORT), with_data(0)));
	Id *server = event(listener);
	FACT(server->channel == listener->channel);
}

CASE(migrate_to_and_from_synchronous)
{
	Id *id = new_id("id", RDMA_PS_TCP);
	CALL(rdma_migrate_id(id, NULL));
	CALL(rdma_migrate_id(id, NULL));
	CALL(rdma_resolve_addr(id, NULL, at(ipv4, PORT), TIMEOUT_MS));
	show_event(id->event);
	CALL(rdma_migrate_id(id, rdma_create_event_channel()));
	FACT(id->event);
	CALL(rdma_resolve_route(id, TIMEOUT_MS));
	event(id);
}

static Id *synchronous_client(enum rdma_port_space space)
{
	Id *id;
	MUST(rdma_create_id(NULL, &id, "client", space));
	MUST(rdma_resolve_addr(id, NULL, at(ipv4, PORT), TIMEOUT_MS));
	show_event(id->event);
	MUST(rdma_resolve_route(id, TIMEOUT_MS));
	show_event(id->event);
	add_qp(id);
	return id;
}

static void connect_synchronously(enum rdma_port_space space)
{
	Id *client = synchronous_client(space);
	CALL(rdma_connect(client, with_data(0)));
	show_event(client->event);
}

CASE(sync_no_listener) { connect_synchronously(RDMA_PS_TCP); }
CASE(sync_no_listener_sidr) { connect_synchronously(RDMA_PS_UDP); }

/* The threads that stand in for a peer print nothing, which keeps the trace in order. */
static void *refuse(void *listener)
{
	MUST(rdma_reject(expect(listener, RDMA_CM_EVENT_CONNECT_REQUEST), pattern(), 6));
	return NULL;
}

static void *accept_and_echo_disconnect(void *listener)
{
	Id *server = expect(listener, RDMA_CM_EVENT_CONNECT_REQUEST);
	add_qp(server);
	MUST(rdma_accept(server, NULL));
	expect(server, RDMA_CM_EVENT_ESTABLISHED);
	MUST(rdma_disconnect(expect(server, RDMA_CM_EVENT_DISCONNECTED)));
	return NULL;
}

static void *complete_connection(void *client)
{
	return expect(client, RDMA_CM_EVENT_ESTABLISHED);
}

static void in_background(void *(*work)(void *), Id *id)
{
	pthread_t thread;
	MUST(pthread_create(&thread, NULL, work, id));
}

CASE(sync_rejected)
{
	in_background(refuse, listening(RDMA_PS_TCP, ipv4, PORT));
	connect_synchronously(RDMA_PS_TCP);
}

CASE(sync_rejected_sidr)
{
	in_background(refuse, listening(RDMA_PS_UDP, ipv4, PORT));
	connect_synchronously(RDMA_PS_UDP);
}

CASE(sync_connect_and_disconnect)
{
	in_background(accept_and_echo_disconnect, listening(RDMA_PS_TCP, ipv4, PORT));
	Id *client = synchronous_client(RDMA_PS_TCP);
	CALL(rdma_connect(client, NULL));
	show_event(client->event);
	CALL(rdma_disconnect(client));
	show_event(client->event);
}

CASE(sync_get_request_needs_synchronous_listener)
{
	Id *server;
	CALL(rdma_get_request(listening(RDMA_PS_TCP, ipv4, PORT), &server));
}

static struct rdma_addrinfo *look_up(const char *node, int flags, int space)
{
	struct rdma_addrinfo *found, hints = { .ai_flags = flags, .ai_port_space = space };
	MUST(rdma_getaddrinfo(node, "7471", &hints, &found));
	say("flags=%#x family=%d type=%d space=%#x source=%s/%d destination=%s/%d route=%zu connect=%zu",
	    found->ai_flags, found->ai_family, found->ai_qp_type, found->ai_port_space,
	    found->ai_src_len ? address_text(found->ai_src_addr) : "none", found->ai_src_len,
	    found->ai_dst_len ? address_text(found->ai_dst_addr) : "none", found->ai_dst_len,
	    found->ai_route_len, found->ai_connect_len);
	return found;
}

CASE(endpoint_address_lookup)
{
	struct rdma_addrinfo *found;
	rdma_freeaddrinfo(look_up(ipv4, 0, RDMA_PS_TCP));
	rdma_freeaddrinfo(look_up(ipv6, RAI_NUMERICHOST, RDMA_PS_UDP));
	rdma_freeaddrinfo(look_up(ipv4, RAI_PASSIVE, RDMA_PS_TCP));
	rdma_freeaddrinfo(look_up(NULL, RAI_PASSIVE, RDMA_PS_UDP));
	CALL(rdma_getaddrinfo(NULL, NULL, NULL, &found));
	CALL(rdma_getaddrinfo("no address", "7471", &(struct rdma_addrinfo){ .ai_flags = RAI_NUMERICHOST }, &found));
}

CASE(endpoint_active)
{
	Id *client;
	CALL(rdma_create_ep(&client, look_up(ipv4, 0, RDMA_PS_TCP), NULL, qp_wishes(IBV_QPT_RC)));
	client->context = "client";
	show_id(client);
	show_qp(client);
	rdma_destroy_ep(client);
}

CASE(endpoint_passive)
{
	Id *listener, *server, *client = routed(RDMA_PS_TCP, ipv4, PORT);
	CALL(rdma_create_ep(&listener, look_up(ipv4, RAI_PASSIVE, RDMA_PS_TCP), NULL, qp_wishes(IBV_QPT_RC)));
	listener->context = "listener";
	FACT(listener->qp);
	CALL(rdma_listen(listener, 0));
	MUST(rdma_connect(client, with_data(10)));
	CALL(rdma_get_request(listener, &server));
	show_event(server->event);
	show_qp(server);
	FACT(server->channel == listener->channel);
	in_background(complete_connection, client);
	CALL(rdma_accept(server, NULL));
	show_event(server->event);
	transfer(server->qp, client->qp, NULL);
}
