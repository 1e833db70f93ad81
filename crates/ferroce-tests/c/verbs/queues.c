/* Queues and their asynchronous events. */
#include <sys/mman.h>

#include "rig.h"

static void move_to(struct ibv_qp *qp, enum ibv_qp_state state, int more)
{
	struct ibv_qp_attr attr = { .qp_state = state, .en_sqd_async_notify = 1 };
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | more));
}

void check_shared_queue(void)
{
	struct rig rig = open_rig();
	struct ibv_qp_init_attr_ex attr = qp_defaults(&rig, IBV_QPT_RC);
	struct ibv_qp *sender = make_qp(&rig, attr);
	CHECK(attr.srq = ibv_create_srq(rig.pd, &(struct ibv_srq_init_attr){ .attr = { 2, 1, 0 } }));
	struct ibv_qp *receiver = make_qp(&rig, attr);
	connect_pair(&rig, sender, receiver);

	struct ibv_srq_attr sizes = { .max_wr = 4, .srq_limit = 4 };
	CHECK(!ibv_modify_srq(attr.srq, &sizes, IBV_SRQ_MAX_WR));
	for (int i = 0; i < 4; i++)
		CHECK(!post_receive(receiver, piece(&rig, 0, 8)));
	CHECK(!ibv_modify_srq(attr.srq, &sizes, IBV_SRQ_LIMIT));
	CHECK(!post_send(sender, piece(&rig, 8, 8)));
	CHECK(expect_event(&rig, IBV_EVENT_SRQ_LIMIT_REACHED).element.srq == attr.srq);
	CHECK(!ibv_query_srq(attr.srq, &sizes) && sizes.max_wr >= 4 && sizes.srq_limit == 0);

	expect_successes(rig.cq, 2);
	move_to(receiver, IBV_QPS_ERR, 0);
	CHECK(expect_event(&rig, IBV_EVENT_QP_LAST_WQE_REACHED).element.qp == receiver);
	CHECK(ibv_destroy_srq(attr.srq) == EBUSY);
	CHECK(!ibv_destroy_qp(receiver) && !ibv_destroy_srq(attr.srq));
}

void check_drain(void)
{
	struct rig rig = open_rig();
	struct ibv_qp *qp = make_qp(&rig, qp_defaults(&rig, IBV_QPT_RC));
	connect_to(&rig, qp, qp->qp_num);
	move_to(qp, IBV_QPS_SQD, IBV_QP_EN_SQD_ASYNC_NOTIFY);
	CHECK(expect_event(&rig, IBV_EVENT_SQ_DRAINED).element.qp == qp);

	CHECK(!post_receive(qp, piece(&rig, 0, 8)) && !post_send(qp, piece(&rig, 8, 8)));
	usleep(20000);
	CHECK(ibv_poll_cq(rig.cq, 1, &(struct ibv_wc){}) == 0);
	move_to(qp, IBV_QPS_RTS, 0);
	expect_successes(rig.cq, 2);
}

void check_overrun(void)
{
	struct rig rig = open_rig();
	struct ibv_qp_init_attr_ex attr = qp_defaults(&rig, IBV_QPT_RC);
	CHECK(attr.recv_cq = ibv_create_cq(rig.context, 1, NULL, NULL, 0));
	CHECK(attr.recv_cq->cqe < DEPTH);
	struct ibv_qp *qp = make_qp(&rig, attr);
	connect_to(&rig, qp, qp->qp_num);
	for (int i = 0; i < DEPTH; i++)
		CHECK(!post_receive(qp, piece(&rig, 0, 8)));
	move_to(qp, IBV_QPS_ERR, 0);
	CHECK(expect_event(&rig, IBV_EVENT_CQ_ERR).element.cq == attr.recv_cq);
}

static uint64_t nanoseconds(struct timespec time)
{
	return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static uint64_t device_clock(struct rig *rig)
{
	struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };
	CHECK(!ibv_query_rt_values_ex(rig->context, &values));
	return nanoseconds(values.raw_clock);
}

void check_timestamps(void)
{
	struct rig rig = open_rig();
	struct ibv_cq_init_attr_ex wanted = {
		.cqe = DEPTH,
		.wc_flags = IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP |
			    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK,
	};
	struct ibv_cq_ex *cq = ibv_create_cq_ex(rig.context, &wanted);
	struct ibv_qp_init_attr_ex attr = qp_defaults(&rig, IBV_QPT_RC);
	CHECK(attr.recv_cq = ibv_cq_ex_to_cq(cq));
	struct ibv_qp *qp = make_qp(&rig, attr);
	connect_to(&rig, qp, qp->qp_num);

	struct ibv_poll_cq_attr plain = {};
	CHECK(ibv_start_poll(cq, &plain) == ENOENT);
	uint64_t before = device_clock(&rig);
	CHECK(!post_receive(qp, piece(&rig, 0, 64)) && !post_send(qp, piece(&rig, 64, 5)));
	expect_successes(rig.cq, 1);
	uint64_t after = device_clock(&rig);

	CHECK(!ibv_start_poll(cq, &plain) && cq->status == IBV_WC_SUCCESS);
	CHECK(ibv_wc_read_opcode(cq) == IBV_WC_RECV && ibv_wc_read_byte_len(cq) == 5);
	CHECK(ibv_wc_read_qp_num(cq) == qp->qp_num);
	CHECK(before <= ibv_wc_read_completion_ts(cq) && ibv_wc_read_completion_ts(cq) <= after);
	CHECK(labs((long)(ibv_wc_read_completion_wallclock_ns(cq) / 1000000000) - time(NULL)) < 60);
	CHECK(ibv_next_poll(cq) == ENOENT);
	ibv_end_poll(cq);
}

/* An ibv_wr_* batch is posted whole or not at all, and its inline data is copied at once. */
void check_batches(void)
{
	struct rig rig = open_rig();
	struct ibv_qp_init_attr_ex attr = qp_defaults(&rig, IBV_QPT_RC);
	attr.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
	attr.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE;
	struct ibv_qp *qp = make_qp(&rig, attr);
	struct ibv_qp_ex *builder = ibv_qp_to_qp_ex(qp);
	connect_to(&rig, qp, qp->qp_num);

	enum { ABORTED, TOO_LONG, TOO_MANY, GOOD };
	for (int batch = ABORTED; batch <= GOOD; batch++) {
		ibv_wr_start(builder);
		for (int i = 0; i < (batch == TOO_MANY ? DEPTH + 1 : 2); i++) {
			char bytes[65] = { 'a' + i };
			builder->wr_id = 10 * batch + i;
			ibv_wr_rdma_write(builder, rig.mr->rkey, (uintptr_t)rig.buffer + 100 * batch + i);
			ibv_wr_set_inline_data(builder, bytes, batch == TOO_LONG && i ? 65 : 1);
			bytes[0] = 0;
		}
		if (batch == ABORTED)
			ibv_wr_abort(builder);
		else
			CHECK((ibv_wr_complete(builder) == 0) == (batch == GOOD));
	}
	CHECK(next_completion(rig.cq).wr_id == 30 && next_completion(rig.cq).wr_id == 31);
	CHECK(!rig.buffer[0] && !rig.buffer[100] && !rig.buffer[200]);
	CHECK(!strcmp(rig.buffer + 300, "ab"));
}

void check_reply_address(void)
{
	struct rig rig = open_rig();
	struct ibv_qp_init_attr_ex attr = qp_defaults(&rig, IBV_QPT_UD);
	attr.sq_sig_all = 0;
	struct ibv_qp *qp = make_qp(&rig, attr);
	connect_to(&rig, qp, 0);
	struct ibv_ah_attr address = own_address(&rig);
	struct ibv_ah *ah = ibv_create_ah(rig.pd, &address);
	for (uint32_t round = 0; round < 2; round++) {
		struct ibv_send_wr *bad, request = {
			.opcode = IBV_WR_SEND_WITH_IMM,
			.imm_data = 0x01020304,
			.wr.ud = { ah, qp->qp_num, 7 },
		};
		CHECK(ah && !post_receive(qp, piece(&rig, 1, 40)) && !ibv_post_send(qp, &request, &bad));
		struct ibv_wc got = next_completion(rig.cq);
		CHECK(got.status == IBV_WC_SUCCESS && got.byte_len == 40 && got.src_qp == qp->qp_num);
		CHECK(got.wc_flags == (IBV_WC_GRH | IBV_WC_WITH_IMM) && got.imm_data == 0x01020304);
		CHECK(!ibv_destroy_ah(ah));
		ah = ibv_create_ah_from_wc(rig.pd, &got, (void *)(rig.buffer + 1), 1);
	}
}

/* Nothing is pinned, so the test runs this under a tiny RLIMIT_MEMLOCK. */
void check_large_region(void)
{
	struct rig rig = open_rig();
	size_t size = 1 << 30;
	char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE,
			    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	struct ibv_mr *mr = ibv_reg_mr(rig.pd, memory, size, ALL_ACCESS);
	CHECK(mr);
	struct ibv_qp *qp = make_qp(&rig, qp_defaults(&rig, IBV_QPT_RC));
	connect_to(&rig, qp, qp->qp_num);
	rig.buffer[0] = 'z';
	struct ibv_sge sge = piece(&rig, 0, 1);
	struct ibv_send_wr *bad, request = {
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = IBV_WR_RDMA_WRITE,
		.wr.rdma = { (uintptr_t)memory + size - 1, mr->rkey },
	};
	CHECK(!ibv_post_send(qp, &request, &bad));
	expect_successes(rig.cq, 1);
	CHECK(memory[size - 1] == 'z');
}
