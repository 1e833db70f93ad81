/* Two processes of one host, a server and a client, with memory in which to tell each other things. */
#pragma once

#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

#define MUST(ok) do { if (!(ok)) { fprintf(stderr, "%s:%d: %s (%m)\n", __func__, __LINE__, #ok); _exit(1); } } while (0)

enum { MIB = 1 << 20, SIGNALED = IBV_SEND_SIGNALED };

extern struct board {
	_Atomic long arrivals, flag;
	/* Each side's process, and the memory that the server offers. */
	pid_t server, client;
	uint64_t address;
	uint32_t key;
} *board;

extern bool serves;
extern const char *host;
extern struct rdma_event_channel *events;
extern struct ibv_pd *pd;
extern struct ibv_comp_channel *channel;
extern struct ibv_cq *cq;

/* Waits for the other side to get here too. */
void meet(void);
/* Stops the other side, and returns once it has stopped. */
void stop_other(void);
void continue_other(void);
void expect(enum rdma_cm_event_type kind);
/* Both sides call these. The server's end of `start_connection` is not yet established. */
struct rdma_cm_id *start_connection(void);
struct rdma_cm_id *connection(void);
void close_connection(struct rdma_cm_id *id);
struct ibv_mr *region(size_t length);
void offer(struct ibv_mr *mr);
/* The local range starts at `from` in `mr`, and the remote one at `to` in what was offered. */
void post(struct rdma_cm_id *id, enum ibv_wr_opcode opcode, struct ibv_mr *mr, size_t from, size_t to, uint32_t length, int flags);
void post_receive(struct rdma_cm_id *id, struct ibv_mr *mr);
struct ibv_wc completion(struct ibv_cq *from);
void succeeds(void);

void case_read_order(long length);
void case_window(long type);
void case_deregistration(long stops);
void case_xrc_queue(long length);
void case_acknowledgements(long exits);
void case_ready_to_use(long rounds);
void case_fairness(long length);
void case_pod(long rounds);
void case_direct_wake(long requests);
void case_late_ring(long destroys);
