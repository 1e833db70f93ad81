/* Connections, and the traffic over them. */
#include "faults.h"

#include <errno.h>
#include <netdb.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct rdma_cm_event *next_event(struct rdma_event_channel *events,
					enum rdma_cm_event_type kind)
{
	struct pollfd readable = {.fd = events->fd, .events = POLLIN};
	struct rdma_cm_event *event;

	check(poll(&readable, 1, PATIENCE_MS) == 1, rdma_event_str(kind));
	require(!rdma_get_cm_event(events, &event), "rdma_get_cm_event");
	errno = event->status < 0 ? -event->status : ECONNREFUSED;
	require(event->event == kind, rdma_event_str(event->event));
	return event;
}

void expect_event(struct end *end, enum rdma_cm_event_type kind)
{
	rdma_ack_cm_event(next_event(end->events, kind));
}

static struct rdma_event_channel *create_channel(void)
{
	struct rdma_event_channel *events = rdma_create_event_channel();

	require(events, "rdma_create_event_channel");
	return events;
}

struct rdma_cm_id *listen_on(int port)
{
	struct sockaddr_in any = {.sin_family = AF_INET, .sin_port = htons(port)};
	struct rdma_cm_id *listener;

	require(!rdma_create_id(create_channel(), &listener, NULL, RDMA_PS_TCP), "rdma_create_id");
	require(!rdma_bind_addr(listener, (struct sockaddr *)&any), "rdma_bind_addr");
	require(!rdma_listen(listener, 8), "rdma_listen");
	return listener;
}

void close_listener(struct rdma_cm_id *listener)
{
	struct rdma_event_channel *events = listener->channel;

	require(!rdma_destroy_id(listener), "rdma_destroy_id");
	rdma_destroy_event_channel(events);
}

void post_receive(struct end *end, uint64_t slot)
{
	struct ibv_sge sge = {(uintptr_t)end->memory->received[slot], MESSAGE, end->mr->lkey};
	struct ibv_recv_wr *bad, request = {.wr_id = slot, .sg_list = &sge, .num_sge = 1};

	require(!(errno = ibv_post_recv(end->id->qp, &request, &bad)), "ibv_post_recv");
}

void post_empty_send(struct end *end)
{
	struct ibv_send_wr *bad, send = {.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};

	require(!(errno = ibv_post_send(end->id->qp, &send, &bad)), "ibv_post_send");
}

/* Makes the queue pair, and connects or accepts with it. */
static void offer(struct end *end, int (*call)(struct rdma_cm_id *, struct rdma_conn_param *))
{
	int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
	struct ibv_context *context = end->id->verbs;

	require((end->memory = malloc(sizeof(struct memory))), "malloc");
	require((end->pd = ibv_alloc_pd(context)), "ibv_alloc_pd");
	require((end->channel = ibv_create_comp_channel(context)), "ibv_create_comp_channel");
	require((end->cq = ibv_create_cq(context, 8 * DEPTH, NULL, end->channel, 0)), "ibv_create_cq");
	require((end->mr = ibv_reg_mr(end->pd, end->memory, sizeof(struct memory), access)), "ibv_reg_mr");

	struct ibv_qp_init_attr attributes = {.send_cq = end->cq, .recv_cq = end->cq,
					      .cap = {4 * DEPTH, DEPTH, 1, 1, 0}, .qp_type = IBV_QPT_RC};
	typeof(end->peer) own = {(uintptr_t)end->memory->target, end->mr->rkey};
	struct rdma_conn_param parameters = {&own, sizeof(own), 1, 1, .retry_count = 7,
					     .rnr_retry_count = 7};

	require(!rdma_create_qp(end->id, end->pd, &attributes), "rdma_create_qp");
	for (int slot = 0; slot < DEPTH; slot++)
		post_receive(end, slot);
	require(!(errno = ibv_req_notify_cq(end->cq, 0)), "ibv_req_notify_cq");
	require(!call(end->id, &parameters), "rdma_connect or rdma_accept");
}

void accept_end(struct end *end, struct rdma_cm_id *listener)
{
	struct rdma_cm_event *event = next_event(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);

	*end = (struct end){.events = create_channel(), .id = event->id};
	memcpy(&end->peer, event->param.conn.private_data, sizeof(end->peer));
	rdma_ack_cm_event(event);
	require(!rdma_migrate_id(end->id, end->events), "rdma_migrate_id");
	offer(end, rdma_accept);
	expect_event(end, RDMA_CM_EVENT_ESTABLISHED);
}

void connect_end(struct end *end, const char *address, int port)
{
	struct sockaddr_in peer = {.sin_family = AF_INET, .sin_port = htons(port)};
	struct addrinfo *found, hints = {.ai_flags = AI_NUMERICHOST, .ai_family = AF_INET};

	require(!getaddrinfo(address, NULL, &hints, &found), "getaddrinfo");
	peer.sin_addr = ((struct sockaddr_in *)found->ai_addr)->sin_addr;
	freeaddrinfo(found);
	*end = (struct end){.events = create_channel()};
	require(!rdma_create_id(end->events, &end->id, NULL, RDMA_PS_TCP), "rdma_create_id");
	require(!rdma_resolve_addr(end->id, NULL, (struct sockaddr *)&peer, 5000), "rdma_resolve_addr");
	expect_event(end, RDMA_CM_EVENT_ADDR_RESOLVED);
	require(!rdma_resolve_route(end->id, 5000), "rdma_resolve_route");
	expect_event(end, RDMA_CM_EVENT_ROUTE_RESOLVED);
	offer(end, rdma_connect);

	struct rdma_cm_event *event = next_event(end->events, RDMA_CM_EVENT_ESTABLISHED);

	memcpy(&end->peer, event->param.conn.private_data, sizeof(end->peer));
	rdma_ack_cm_event(event);
}

void close_end(struct end *end)
{
	rdma_disconnect(end->id);
	rdma_destroy_qp(end->id);
	check(!ibv_dereg_mr(end->mr) && !ibv_destroy_cq(end->cq) &&
	      !ibv_destroy_comp_channel(end->channel) && !ibv_dealloc_pd(end->pd) &&
	      !rdma_destroy_id(end->id), "everything can be destroyed");
	rdma_destroy_event_channel(end->events);
	free(end->memory);
}

static uint8_t byte_of(uint32_t message, uint32_t index)
{
	return message * 131 + index * 7 + (index >> 8);
}

void start_exchange(struct end *end)
{
	struct memory *memory = end->memory;
	uint32_t length = end->length = 1 + random() % (random() % 4 ? MESSAGE : LARGEST);
	struct ibv_sge source = {(uintptr_t)memory->source, length, end->mr->lkey};
	struct ibv_sge fetched = source, message = source;

	for (uint32_t index = 0; index < length; index++)
		memory->source[index] = byte_of(end->sent, index);
	end->sent++;
	fetched.addr = (uintptr_t)memory->fetched;
	message.length = length < MESSAGE ? length : MESSAGE;

	struct ibv_send_wr send = {.sg_list = &message, .num_sge = 1, .opcode = IBV_WR_SEND,
				   .send_flags = IBV_SEND_SIGNALED};
	struct ibv_send_wr read = {.next = &send, .sg_list = &fetched, .num_sge = 1,
				   .opcode = IBV_WR_RDMA_READ,
				   .wr.rdma = {end->peer.address, end->peer.key}};
	struct ibv_send_wr *bad, write = read;

	write.next = &read;
	write.sg_list = &source;
	write.opcode = IBV_WR_RDMA_WRITE;
	require(!(errno = ibv_post_send(end->id->qp, &write, &bad)), "ibv_post_send");
}

enum news { DONE, ENDED, SILENCE };

static enum news await_news(struct end *end, int timeout_ms)
{
	struct pollfd watched[] = {{end->channel->fd, POLLIN, 0}, {end->events->fd, POLLIN, 0}};
	struct ibv_wc completion;
	struct ibv_cq *cq;
	void *context;

	for (;;) {
		while (ibv_poll_cq(end->cq, 1, &completion) == 1) {
			if (completion.status != IBV_WC_SUCCESS)
				return ENDED;
			if (completion.opcode == IBV_WC_SEND)
				return DONE;
			for (uint32_t index = 0; index < completion.byte_len; index++)
				if (end->memory->received[completion.wr_id][index] != byte_of(end->received, index))
					check(false, "each message comes once, in order and intact");
			end->received++;
			post_receive(end, completion.wr_id);
		}
		if (poll(watched, 2, timeout_ms) == 0)
			return SILENCE;
		if (watched[0].revents) {
			require(!ibv_get_cq_event(end->channel, &cq, &context), "ibv_get_cq_event");
			ibv_ack_cq_events(cq, 1);
			require(!(errno = ibv_req_notify_cq(cq, 0)), "ibv_req_notify_cq");
		} else if (watched[1].revents) {
			return ENDED;
		}
	}
}

bool finish_exchange(struct end *end)
{
	enum news news = await_news(end, PATIENCE_MS);

	check(news != SILENCE, "an exchange ends");
	check(news == ENDED || !memcmp(end->memory->source, end->memory->fetched, end->length),
	      "a READ fetches what was written");
	return news == DONE;
}

bool exchange(struct end *end)
{
	start_exchange(end);
	return finish_exchange(end);
}

void serve(struct end *end, int timeout_ms)
{
	check(await_news(end, timeout_ms) == SILENCE, "the connection lasts");
}
