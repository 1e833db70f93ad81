/* Verified traffic that the cases keep up while things go wrong. See main.c for the cases. */
#pragma once

#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#define LARGEST (200 * 1024)
#define MESSAGE 3000
#define DEPTH 16
/* How long any wait may last before it counts as a stall. */
#define PATIENCE_MS 60000
/* The exit status after a call that failed with an errno. */
#define REFUSED 3

struct memory {
	uint8_t source[LARGEST], fetched[LARGEST], target[LARGEST], received[DEPTH][MESSAGE];
};

/* One end of a connection. Both ends do the same things to each other. */
struct end {
	struct rdma_event_channel *events;
	struct rdma_cm_id *id;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_mr *mr;
	struct memory *memory;
	struct {
		uint64_t address;
		uint32_t key;
	} peer;
	uint32_t sent, received, length;
};

/* Ends the process with REFUSED, and errno's name, unless the call worked. */
void require(bool worked, const char *call);
/* Ends the process with status 1 unless the fact holds. */
void check(bool holds, const char *fact);
double milliseconds(void);

struct rdma_cm_id *listen_on(int port);
void close_listener(struct rdma_cm_id *listener);
void accept_end(struct end *end, struct rdma_cm_id *listener);
void connect_end(struct end *end, const char *address, int port);
void expect_event(struct end *end, enum rdma_cm_event_type kind);
void close_end(struct end *end);
void post_receive(struct end *end, uint64_t slot);
void post_empty_send(struct end *end);

/* Posts a WRITE, a READ of the same bytes and a SEND. */
void start_exchange(struct end *end);
/* Checks what arrives until the exchange is done. False if the connection ends first. */
bool finish_exchange(struct end *end);
bool exchange(struct end *end);
/* Checks what arrives for a while. */
void serve(struct end *end, int timeout_ms);

/* Runs a function in a forked child, which dies with this process. */
pid_t start_child(void (*work)(void *), void *argument);
int await_child(pid_t child);
/* One process tells another through a pipe that it may go on. */
void tell(int pipe_end);
void hear(int pipe_end);

void case_kills(char **arguments);
void case_threads(char **arguments);
void case_epoll(char **arguments);
void case_farewell(char **arguments);
void case_scarce(char **arguments);
void case_starved(char **arguments);
void case_watcher(char **arguments);
void case_event_loop(char **arguments);
void case_deny(char **arguments);
