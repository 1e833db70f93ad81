/* A node is one event channel with its connections, which share a domain, a CQ and a buffer. */
#pragma once
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#define MUST(ok) do { if (!(ok)) { fprintf(stderr, "%s:%d: %s: %m\n", __func__, __LINE__, #ok); exit(1); } } while (0)

enum { FIRST_PORT = 7000, BUFFER = 8192 };

struct node {
	struct rdma_event_channel *channel;
	struct ibv_pd *domain;
	struct ibv_cq *cq;
	struct ibv_mr *region;
	uint32_t depth;          /* of each QP's queues */
	bool hangs_up;           /* disconnects as soon as it is connected */
	struct rdma_cm_id **ids; /* the first `capacity` that were established */
	int capacity, established, ended;
};

extern const char *address;

void start_node(struct node *node, uint32_t depth, int capacity);
void listen_on(struct node *node, int port);
void dial(struct node *node, int port);
void handle_event(struct node *node);
void post_receive(struct node *node, struct rdma_cm_id *id);
void post_send(struct node *node, struct rdma_cm_id *id, enum ibv_wr_opcode opcode, uint32_t length, bool signaled);
int poll_one(struct node *node); /* the opcode of a successful completion, or -1 if there is none */
