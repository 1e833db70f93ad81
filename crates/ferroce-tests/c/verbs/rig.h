/* Checks of the verbs that rdma-core's own suite leaves out. The first argument names one. */
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition)                                                                     \
	do {                                                                                 \
		if (!(condition)) {                                                          \
			fprintf(stderr, "%s:%d: %s (errno %d)\n", __FILE__, __LINE__,        \
				#condition, errno);                                          \
			exit(1);                                                             \
		}                                                                            \
	} while (0)

/* The call returns null, and sets errno to this. */
#define REFUSED(call, expected) CHECK((errno = 0, !(call)) && errno == (expected))

enum {
	DEPTH = 15,
	ALL_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
		     IBV_ACCESS_REMOTE_ATOMIC,
};

/* The first device, with a registered buffer. */
struct rig {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_mr *mr;
	char *buffer;
};

struct rig open_rig(void);
void close_rig(struct rig *rig);
struct ibv_qp_init_attr_ex qp_defaults(struct rig *rig, enum ibv_qp_type type);
struct ibv_qp *make_qp(struct rig *rig, struct ibv_qp_init_attr_ex attr);
struct ibv_ah_attr own_address(struct rig *rig);
void connect_to(struct rig *rig, struct ibv_qp *qp, uint32_t peer);
void connect_pair(struct rig *rig, struct ibv_qp *one, struct ibv_qp *other);
struct ibv_sge piece(struct rig *rig, size_t offset, uint32_t length);
int post_receive(struct ibv_qp *qp, struct ibv_sge sge);
int post_send(struct ibv_qp *qp, struct ibv_sge sge);
struct ibv_wc next_completion(struct ibv_cq *cq);
void expect_successes(struct ibv_cq *cq, int count);
struct ibv_async_event expect_event(struct rig *rig, enum ibv_event_type type);

void check_null_arguments(void);
void check_limits(void);
void check_unsupported(void);
void check_busy_objects(void);
void check_shared_queue(void);
void check_drain(void);
void check_overrun(void);
void check_timestamps(void);
void check_batches(void);
void check_reply_address(void);
void check_large_region(void);
void check_fork(void);
void check_cancellation(void);
void check_signals(void);
void check_closing_everything(void);
void check_daemonising(void);
void check_forking_while_busy(void);
void check_exiting_while_busy(void);
void check_main_thread_ends_first(void);
void check_calls_from_a_handler(void);
void check_signal_in_a_destructor(void);
void check_edges(void);
void check_handler_inside_malloc(void);
void check_pending_cancellation(void);
void check_hookable_functions(void);
