/* Operations that fail: each with the standard status, and without touching memory. */
#include "data_path.h"

enum { WINDOW = 64 * 1024 };
enum fault { WRONG_KEY, PAST_THE_END, BEFORE_THE_START, NO_RIGHT, OTHER_DOMAIN, DEREGISTERED };

static int right_for(enum ibv_wr_opcode opcode)
{
	if (opcode == IBV_WR_RDMA_WRITE)
		return IBV_ACCESS_REMOTE_WRITE;
	return opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_ATOMIC;
}

/* Only the side whose memory would be read has anything in it. */
static void prepare_memory(enum ibv_wr_opcode opcode)
{
	if (opcode == IBV_WR_RDMA_READ ? target : requester)
		fill(0, 3 * WINDOW, 0);
}

static void check_memory(enum ibv_wr_opcode opcode)
{
	meet();
	if (opcode == IBV_WR_RDMA_READ ? target : requester)
		CHECK(holds(0, 3 * WINDOW, 0));
	else
		CHECK(is_blank(0, BUFFER));
}

/* A good write follows the bad request, and must be flushed without being carried out. */
static void fail_with(struct ibv_send_wr request, enum ibv_wc_status status)
{
	struct ibv_sge local = piece(0, 8);
	struct ibv_send_wr follower = work(IBV_WR_RDMA_WRITE, &local, 1, 0);
	request.wr_id = 1;
	request.send_flags = 0;
	request.next = &follower;
	follower.wr_id = 2;
	EQUAL(try_post(request), 0);
	struct ibv_wc first = next_completion(self.sends), second = next_completion(self.sends);
	EQUAL(first.status, status);
	EQUAL(first.wr_id, 1);
	EQUAL(second.status, IBV_WC_WR_FLUSH_ERR);
	EQUAL(second.wr_id, 2);
	EQUAL(qp_state(), IBV_QPS_ERR);
}

static void remote_fault(enum ibv_wr_opcode opcode, enum fault fault)
{
	uint32_t length = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? 8 : WINDOW;
	struct ibv_pd *domain = fault == OTHER_DOMAIN ? ibv_alloc_pd(device) : self.domain;
	int rights = fault == NO_RIGHT ? ALL_RIGHTS & ~right_for(opcode) : ALL_RIGHTS;
	struct ibv_mr *window = ibv_reg_mr(domain, self.bytes + WINDOW, WINDOW, rights);
	CHECK(window);
	prepare_memory(opcode);
	connect_endpoints();
	offer(window);
	if (fault == DEREGISTERED)
		EQUAL(ibv_dereg_mr(window), 0);
	meet();
	if (requester) {
		struct ibv_sge local = piece(0, length);
		int offset = fault == PAST_THE_END ? WINDOW - (int)length + 8 : fault == BEFORE_THE_START ? -8 : 0;
		self.peer.key ^= fault == WRONG_KEY ? 0x80 : 0;
		fail_with(work(opcode, &local, 1, offset), IBV_WC_REM_ACCESS_ERR);
	}
	/* Between hosts a READ may be asked for in parts, and those within the region are allowed. */
	if (requester && opcode == IBV_WR_RDMA_READ && fault == PAST_THE_END)
		blank(0, WINDOW - 8);
	check_memory(opcode);
	if (fault != DEREGISTERED)
		EQUAL(ibv_dereg_mr(window), 0);
	if (fault == OTHER_DOMAIN)
		EQUAL(ibv_dealloc_pd(domain), 0);
}

#define REMOTE_FAULTS(name, opcode) \
	CASE(name##_wrong_key) { remote_fault(opcode, WRONG_KEY); } \
	CASE(name##_past_the_end) { remote_fault(opcode, PAST_THE_END); } \
	CASE(name##_before_the_start) { remote_fault(opcode, BEFORE_THE_START); } \
	CASE(name##_without_the_right) { remote_fault(opcode, NO_RIGHT); } \
	CASE(name##_in_another_domain) { remote_fault(opcode, OTHER_DOMAIN); } \
	CASE(name##_after_deregistration) { remote_fault(opcode, DEREGISTERED); }

REMOTE_FAULTS(write, IBV_WR_RDMA_WRITE)
REMOTE_FAULTS(read, IBV_WR_RDMA_READ)
REMOTE_FAULTS(atomic, IBV_WR_ATOMIC_FETCH_AND_ADD)

/* Devices disagree on whether this is an access error or an invalid request. */
CASE(write_to_a_qp_without_the_right)
{
	self.settings.rights = IBV_ACCESS_REMOTE_READ;
	prepare_memory(IBV_WR_RDMA_WRITE);
	connect_endpoints();
	if (requester) {
		post(IBV_WR_RDMA_WRITE, piece(0, 100), 0);
		enum ibv_wc_status status = next_completion(self.sends).status;
		CHECK(status == IBV_WC_REM_ACCESS_ERR || status == IBV_WC_REM_INV_REQ_ERR);
	}
	check_memory(IBV_WR_RDMA_WRITE);
}

static void request_fault(enum ibv_wr_opcode opcode, struct ibv_sge local, int offset, enum ibv_wc_status status)
{
	prepare_memory(opcode);
	connect_endpoints();
	if (requester)
		fail_with(work(opcode, &local, 1, offset), status);
	check_memory(opcode);
}

SPECIFIED_CASE(atomic_misaligned)
{
	request_fault(IBV_WR_ATOMIC_FETCH_AND_ADD, piece(0, 8), 4, IBV_WC_REM_INV_REQ_ERR);
}

SPECIFIED_CASE(local_wrong_key)
{
	struct ibv_sge local = piece(0, 100);
	local.lkey ^= 0x80;
	request_fault(IBV_WR_RDMA_WRITE, local, 0, IBV_WC_LOC_PROT_ERR);
}

SPECIFIED_CASE(local_past_the_end)
{
	request_fault(IBV_WR_RDMA_WRITE, piece(BUFFER - 99, 100), 0, IBV_WC_LOC_PROT_ERR);
}

SPECIFIED_CASE(local_read_into_a_read_only_region)
{
	struct ibv_mr *read_only = ibv_reg_mr(self.domain, self.bytes, WINDOW, 0);
	CHECK(read_only);
	struct ibv_sge local = { (uintptr_t)self.bytes, 100, read_only->lkey };
	if (target)
		fill(0, 100, 0);
	connect_endpoints();
	if (requester) {
		post(IBV_WR_RDMA_READ, local, 0);
		EQUAL(next_completion(self.sends).status, IBV_WC_LOC_PROT_ERR);
		CHECK(is_blank(0, BUFFER));
	}
	EQUAL(ibv_dereg_mr(read_only), 0);
}

static void receive_fault(struct ibv_sge room, enum ibv_wc_status at_target, enum ibv_wc_status at_requester)
{
	prepare_memory(IBV_WR_SEND);
	connect_endpoints();
	if (target)
		receive_into(room);
	meet();
	if (requester) {
		struct ibv_sge local = piece(0, 200);
		fail_with(work(IBV_WR_SEND, &local, 1, 0), at_requester);
	} else {
		EQUAL(next_completion(self.receives).status, at_target);
		EQUAL(qp_state(), IBV_QPS_ERR);
	}
	check_memory(IBV_WR_SEND);
}

SPECIFIED_CASE(receive_too_small)
{
	receive_fault(piece(0, 199), IBV_WC_LOC_LEN_ERR, IBV_WC_REM_INV_REQ_ERR);
}

SPECIFIED_CASE(receive_wrong_key)
{
	struct ibv_sge room = piece(0, 200);
	room.lkey ^= 0x80;
	receive_fault(room, IBV_WC_LOC_PROT_ERR, IBV_WC_REM_OP_ERR);
}

CASE(receiver_not_ready_without_retries)
{
	self.settings.rnr_retry = 0;
	request_fault(IBV_WR_SEND, piece(0, 100), 0, IBV_WC_RNR_RETRY_EXC_ERR);
}

CASE(receiver_not_ready_after_retries)
{
	self.settings.rnr_retry = 3;
	request_fault(IBV_WR_SEND, piece(0, 100), 0, IBV_WC_RNR_RETRY_EXC_ERR);
}

static void destroy_qp(void)
{
	EQUAL(ibv_destroy_qp(self.qp), 0);
	self.qp = NULL;
}

static void silent_target(void (*silence)(void))
{
	self.settings.retry = 2;
	self.settings.timeout = 12;
	prepare_memory(IBV_WR_RDMA_WRITE);
	connect_endpoints();
	if (target)
		silence();
	meet();
	if (requester) {
		struct ibv_sge local = piece(0, 100);
		fail_with(work(IBV_WR_RDMA_WRITE, &local, 1, 0), IBV_WC_RETRY_EXC_ERR);
	}
	check_memory(IBV_WR_RDMA_WRITE);
}

CASE(retries_run_out_on_a_destroyed_qp) { silent_target(destroy_qp); }
CASE(retries_run_out_on_a_failed_qp) { silent_target(force_error); }

static void expect_flush(struct ibv_cq *cq, uint64_t id)
{
	struct ibv_wc done = next_completion(cq);
	EQUAL(done.status, IBV_WC_WR_FLUSH_ERR);
	EQUAL(done.wr_id, id);
}

/* The requester's sends wait for receives that the target never posts. */
CASE(flush_in_order)
{
	struct ibv_sge local = piece(0, 8);
	connect_endpoints();
	if (target)
		return;
	for (int id = 0; id < 5; id++) {
		struct ibv_send_wr request = work(IBV_WR_SEND, &local, 1, 0);
		request.wr_id = id;
		request.send_flags = id % 2 ? IBV_SEND_SIGNALED : 0;
		EQUAL(try_post(request), 0);
		post_receive(&local, 1, id);
	}
	force_error();
	for (int id = 0; id < 5; id++) {
		expect_flush(self.sends, id);
		expect_flush(self.receives, id);
	}
}

SPECIFIED_CASE(flush_what_is_posted_afterwards)
{
	connect_endpoints();
	force_error();
	post(IBV_WR_SEND, piece(0, 8), 0);
	receive_into(piece(0, 8));
	expect_flush(self.sends, 0);
	expect_flush(self.receives, 0);
}
