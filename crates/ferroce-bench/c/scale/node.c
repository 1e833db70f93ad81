#include <arpa/inet.h>
#include <string.h>

#include "node.h"

const char *address;

static struct sockaddr *at(struct sockaddr_in *storage, int port)
{
	*storage = (struct sockaddr_in){ .sin_family = AF_INET, .sin_port = htons(port) };
	MUST(inet_aton(address, &storage->sin_addr));
	return (struct sockaddr *)storage;
}

void start_node(struct node *node, uint32_t depth, int capacity)
{
	struct rdma_cm_id *id;
	struct sockaddr_in local;
	*node = (struct node){ .depth = depth, .capacity = capacity, .ids = calloc(capacity + 1, sizeof id) };
	MUST(node->channel = rdma_create_event_channel());
	MUST(!rdma_create_id(node->channel, &id, NULL, RDMA_PS_TCP) && !rdma_bind_addr(id, at(&local, 0)));
	MUST(node->domain = ibv_alloc_pd(id->verbs));
	MUST(node->cq = ibv_create_cq(id->verbs, 4096, NULL, NULL, 0));
	MUST(node->region = ibv_reg_mr(node->domain, calloc(1, BUFFER), BUFFER, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
}

void listen_on(struct node *node, int port)
{
	struct rdma_cm_id *id;
	struct sockaddr_in local;
	MUST(!rdma_create_id(node->channel, &id, NULL, RDMA_PS_TCP));
	MUST(!rdma_bind_addr(id, at(&local, port)) && !rdma_listen(id, 0));
}

void dial(struct node *node, int port)
{
	struct rdma_cm_id *id;
	struct sockaddr_in remote;
	MUST(!rdma_create_id(node->channel, &id, NULL, RDMA_PS_TCP));
	MUST(!rdma_resolve_addr(id, NULL, at(&remote, port), 2000));
}

static void add_qp(struct node *node, struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr wishes = {
		.send_cq = node->cq, .recv_cq = node->cq, .qp_type = IBV_QPT_RC, .cap = { node->depth, node->depth, 1, 1, 0 },
	};
	MUST(!rdma_create_qp(id, node->domain, &wishes));
}

void handle_event(struct node *node)
{
	struct rdma_cm_event *event;
	MUST(!rdma_get_cm_event(node->channel, &event));
	struct rdma_cm_event copy = *event;
	struct rdma_cm_id *id = event->id;
	MUST(!rdma_ack_cm_event(event));
	switch (copy.event) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		MUST(!rdma_resolve_route(id, 2000));
		break;
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
		add_qp(node, id);
		MUST(!rdma_connect(id, NULL));
		break;
	case RDMA_CM_EVENT_CONNECT_REQUEST:
		add_qp(node, id);
		MUST(!rdma_accept(id, NULL));
		break;
	case RDMA_CM_EVENT_ESTABLISHED:
		if (node->established < node->capacity)
			node->ids[node->established] = id;
		node->established++;
		MUST(!node->hangs_up || !rdma_disconnect(id));
		break;
	case RDMA_CM_EVENT_DISCONNECTED:
		rdma_destroy_qp(id);
		MUST(!rdma_destroy_id(id));
		node->ended++;
		break;
	default:
		fprintf(stderr, "%s, status %d, after %d connections\n", rdma_event_str(copy.event), copy.status,
			node->established);
		exit(1);
	}
}

void post_receive(struct node *node, struct rdma_cm_id *id)
{
	struct ibv_sge room = { (uintptr_t)node->region->addr + BUFFER / 2, BUFFER / 2, node->region->lkey };
	struct ibv_recv_wr *bad, request = { .sg_list = &room, .num_sge = 1 };
	MUST(!ibv_post_recv(id->qp, &request, &bad));
}

/* A write aims at the node's own buffer, so it suits only a node that is connected to itself. */
void post_send(struct node *node, struct rdma_cm_id *id, enum ibv_wr_opcode opcode, uint32_t length, bool signaled)
{
	struct ibv_sge bytes = { (uintptr_t)node->region->addr, length, node->region->lkey };
	struct ibv_send_wr *bad, request = {
		.sg_list = &bytes, .num_sge = 1, .opcode = opcode, .send_flags = signaled ? IBV_SEND_SIGNALED : 0,
		.wr.rdma = { bytes.addr + BUFFER / 2, node->region->rkey },
	};
	MUST(!ibv_post_send(id->qp, &request, &bad));
}

int poll_one(struct node *node)
{
	struct ibv_wc done;
	int found = ibv_poll_cq(node->cq, 1, &done);
	MUST(found == 0 || (found == 1 && done.status == IBV_WC_SUCCESS));
	return found ? (int)done.opcode : -1;
}
