/* Calls that are refused, and completion channels. */
#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>

#include "data_path.h"

SPECIFIED_CASE(posting_in_reset_is_refused)
{
	struct ibv_sge local = piece(0, 8);
	struct ibv_recv_wr *bad, receive = { .sg_list = &local, .num_sge = 1 };
	EQUAL(try_post(work(IBV_WR_SEND, &local, 1, 0)), EINVAL);
	EQUAL(ibv_post_recv(self.qp, &receive, &bad), EINVAL);
}

CASE(bad_requests_are_refused)
{
	struct ibv_sge pieces[100], large = piece(0, MIB);
	struct ibv_send_wr too_long = work(IBV_WR_SEND, &large, 1, 0);
	for (int i = 0; i < 100; i++)
		pieces[i] = piece(i, 1);
	too_long.send_flags |= IBV_SEND_INLINE;
	connect_endpoints();
	EQUAL(try_post(work(IBV_WR_SEND, pieces, 100, 0)), EINVAL);
	EQUAL(try_post(too_long), EINVAL);
	post(IBV_WR_RDMA_WRITE, piece(0, 8), 0);
	completed(self.sends, IBV_WC_RDMA_WRITE);
}

/* The target posts no receive, so the requester's sends stay in their queue. */
CASE(full_queues_refuse_more)
{
	struct ibv_sge local = piece(0, 8);
	struct ibv_recv_wr *bad, receive = { .sg_list = &local, .num_sge = 1 };
	int sends = 0, receives = 0, error;
	connect_endpoints();
	if (target)
		return;
	while (!(error = try_post(work(IBV_WR_SEND, &local, 1, 0))))
		CHECK(++sends <= 2 * DEPTH);
	EQUAL(error, ENOMEM);
	while (!(error = ibv_post_recv(self.qp, &receive, &bad)))
		CHECK(++receives <= 2 * DEPTH);
	EQUAL(error, ENOMEM);
	CHECK(sends >= DEPTH && receives >= DEPTH);
}

CASE(bad_transitions_are_refused)
{
	int mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RTS, .port_num = 1 };
	EQUAL(ibv_modify_qp(self.qp, &attr, IBV_QP_STATE), EINVAL);
	attr.qp_state = IBV_QPS_INIT;
	EQUAL(ibv_modify_qp(self.qp, &attr, mask & ~IBV_QP_PORT), EINVAL);
	EQUAL(ibv_modify_qp(self.qp, &attr, mask | IBV_QP_DEST_QPN), EINVAL);
	attr.port_num = 2;
	EQUAL(ibv_modify_qp(self.qp, &attr, mask), EINVAL);
	EQUAL(qp_state(), IBV_QPS_RESET);
	connect_endpoints();
}

#define REFUSED(call, error) do { errno = 0; CHECK(!(call)); EQUAL(errno, error); } while (0)

CASE(bad_objects_are_refused)
{
	struct ibv_qp_init_attr huge = {
		.send_cq = self.sends, .recv_cq = self.sends, .qp_type = IBV_QPT_RC, .cap = { 1 << 30, 1, 1, 1, 0 },
	};
	REFUSED(ibv_reg_mr(self.domain, self.bytes, 8, IBV_ACCESS_REMOTE_WRITE), EINVAL);
	REFUSED(ibv_reg_mr(self.domain, (void *)4096, 8, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	REFUSED(ibv_create_cq(device, 1 << 30, NULL, NULL, 0), EINVAL);
	REFUSED(ibv_create_qp(self.domain, &huge), EINVAL);
	EQUAL(ibv_query_port(device, 2, &(struct ibv_port_attr){ 0 }), EINVAL);
}

CASE(objects_in_use_are_busy)
{
	EQUAL(ibv_dealloc_pd(self.domain), EBUSY);
	EQUAL(ibv_destroy_cq(self.sends), EBUSY);
	EQUAL(ibv_destroy_comp_channel(self.channel), EBUSY);
}

static bool channel_is_readable(int wait_ms)
{
	return poll(&(struct pollfd){ .fd = self.channel->fd, .events = POLLIN }, 1, wait_ms) == 1;
}

static void drain_channel(void)
{
	struct ibv_cq *cq;
	void *context;
	while (!ibv_get_cq_event(self.channel, &cq, &context)) {
		CHECK(cq == self.receives);
		ibv_ack_cq_events(cq, 1);
	}
	EQUAL(errno, EAGAIN);
}

CASE(solicited_only_notification)
{
	EQUAL(fcntl(self.channel->fd, F_SETFL, O_NONBLOCK), 0);
	EQUAL(ibv_req_notify_cq(self.receives, 1), 0);
	connect_endpoints();
	for (int solicited = 0; solicited < 2; solicited++) {
		if (requester) {
			struct ibv_send_wr request = work(IBV_WR_SEND, NULL, 0, 0);
			request.send_flags |= solicited ? IBV_SEND_SOLICITED : 0;
			EQUAL(try_post(request), 0);
			completed(self.sends, IBV_WC_SEND);
		} else {
			receive_into(piece(0, 0));
			completed(self.receives, IBV_WC_RECV);
			EQUAL(channel_is_readable(solicited ? 30000 : 20), solicited);
			drain_channel();
		}
		meet();
	}
}

enum { MESSAGES = 5000 };

static void send_numbered_messages(void)
{
	int outstanding = 0;
	for (uint32_t number = 0; number < MESSAGES; number++) {
		struct ibv_sge local = { (uintptr_t)&number, sizeof number, 0 };
		struct ibv_send_wr request = work(IBV_WR_SEND, &local, 1, 0);
		request.send_flags |= IBV_SEND_INLINE;
		EQUAL(try_post(request), 0);
		/* Bursts of many lengths, so that the target sleeps at every point of its loop. */
		if (++outstanding > (int)(number % 23) || number == MESSAGES - 1)
			for (; outstanding; outstanding--)
				completed(self.sends, IBV_WC_SEND);
	}
}

static void post_slot(uint64_t slot)
{
	struct ibv_sge room = piece(slot * 4, 4);
	post_receive(&room, 1, slot);
}

static void receive_numbered_messages(void)
{
	int epoll = epoll_create1(0);
	struct epoll_event event = { .events = EPOLLIN | EPOLLET };
	struct ibv_wc done;
	EQUAL(epoll_ctl(epoll, EPOLL_CTL_ADD, self.channel->fd, &event), 0);
	for (uint32_t number = 0; number < MESSAGES;) {
		EQUAL(epoll_wait(epoll, &event, 1, 30000), 1);
		drain_channel();
		EQUAL(ibv_req_notify_cq(self.receives, 0), 0);
		while (ibv_poll_cq(self.receives, 1, &done) == 1) {
			EQUAL(done.status, IBV_WC_SUCCESS);
			EQUAL(((uint32_t *)self.bytes)[done.wr_id], number++);
			post_slot(done.wr_id);
		}
	}
	close(epoll);
}

CASE(edge_triggered_epoll_loses_no_wake_up)
{
	EQUAL(fcntl(self.channel->fd, F_SETFL, O_NONBLOCK), 0);
	EQUAL(ibv_req_notify_cq(self.receives, 0), 0);
	connect_endpoints();
	for (int slot = 0; slot < DEPTH; slot++)
		post_slot(slot);
	CHECK(!channel_is_readable(0));
	meet();
	if (requester)
		send_numbered_messages();
	else
		receive_numbered_messages();
	meet();
	drain_channel();
	CHECK(!channel_is_readable(0));
}
