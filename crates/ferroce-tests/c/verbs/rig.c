#include "rig.h"

struct rig open_rig(void)
{
	struct rig rig;
	struct ibv_device **devices = ibv_get_device_list(NULL);
	CHECK(devices && devices[0]);
	CHECK(rig.context = ibv_open_device(devices[0]));
	ibv_free_device_list(devices);
	CHECK(rig.pd = ibv_alloc_pd(rig.context));
	CHECK(rig.cq = ibv_create_cq(rig.context, 4 * DEPTH, NULL, NULL, 0));
	CHECK(rig.buffer = calloc(1, 4096));
	CHECK(rig.mr = ibv_reg_mr(rig.pd, rig.buffer, 4096, ALL_ACCESS));
	return rig;
}

void close_rig(struct rig *rig)
{
	CHECK(!ibv_dereg_mr(rig->mr));
	CHECK(!ibv_destroy_cq(rig->cq));
	CHECK(!ibv_dealloc_pd(rig->pd));
	CHECK(!ibv_close_device(rig->context));
}

struct ibv_qp_init_attr_ex qp_defaults(struct rig *rig, enum ibv_qp_type type)
{
	return (struct ibv_qp_init_attr_ex){
		.send_cq = rig->cq,
		.recv_cq = rig->cq,
		.cap = { DEPTH, DEPTH, 2, 2, 64 },
		.qp_type = type,
		.sq_sig_all = 1,
		.comp_mask = IBV_QP_INIT_ATTR_PD,
		.pd = rig->pd,
	};
}

struct ibv_qp *make_qp(struct rig *rig, struct ibv_qp_init_attr_ex attr)
{
	struct ibv_qp *qp = ibv_create_qp_ex(rig->context, &attr);
	CHECK(qp);
	return qp;
}

struct ibv_ah_attr own_address(struct rig *rig)
{
	struct ibv_ah_attr address = { .is_global = 1, .port_num = 1, .grh.hop_limit = 64 };
	CHECK(!ibv_query_gid(rig->context, 1, 0, &address.grh.dgid));
	return address;
}

void connect_to(struct rig *rig, struct ibv_qp *qp, uint32_t peer)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT,
		.port_num = 1,
		.qp_access_flags = ALL_ACCESS,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer,
		.ah_attr = own_address(rig),
		.max_dest_rd_atomic = 1,
		.max_rd_atomic = 1,
		.min_rnr_timer = 1,
		.timeout = 14,
		.retry_cnt = 7,
		.rnr_retry = 7,
		.qkey = 7,
	};
	int init = IBV_QP_QKEY, receive = 0, send = 0;
	if (qp->qp_type != IBV_QPT_UD) {
		init = IBV_QP_ACCESS_FLAGS;
		receive = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
			  IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
		send = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
	}
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | init));
	attr.qp_state = IBV_QPS_RTR;
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | receive));
	attr.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | send));
	CHECK(qp->state == IBV_QPS_RTS);
}

void connect_pair(struct rig *rig, struct ibv_qp *one, struct ibv_qp *other)
{
	connect_to(rig, one, other->qp_num);
	connect_to(rig, other, one->qp_num);
}

struct ibv_sge piece(struct rig *rig, size_t offset, uint32_t length)
{
	return (struct ibv_sge){ (uintptr_t)rig->buffer + offset, length, rig->mr->lkey };
}

int post_receive(struct ibv_qp *qp, struct ibv_sge sge)
{
	struct ibv_recv_wr request = { .sg_list = &sge, .num_sge = 1 }, *bad;
	return qp->srq ? ibv_post_srq_recv(qp->srq, &request, &bad) : ibv_post_recv(qp, &request, &bad);
}

int post_send(struct ibv_qp *qp, struct ibv_sge sge)
{
	struct ibv_send_wr request = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND }, *bad;
	return ibv_post_send(qp, &request, &bad);
}

struct ibv_wc next_completion(struct ibv_cq *cq)
{
	struct ibv_wc completion;
	int count;
	while (!(count = ibv_poll_cq(cq, 1, &completion)))
		usleep(100);
	CHECK(count == 1);
	return completion;
}

void expect_successes(struct ibv_cq *cq, int count)
{
	while (count--)
		CHECK(next_completion(cq).status == IBV_WC_SUCCESS);
}

struct ibv_async_event expect_event(struct rig *rig, enum ibv_event_type type)
{
	struct ibv_async_event event;
	CHECK(!ibv_get_async_event(rig->context, &event));
	CHECK(event.event_type == type);
	ibv_ack_async_event(&event);
	return event;
}

int main(int count, char **arguments)
{
#define CASE(name) { #name, check_##name }
	static const struct {
		const char *name;
		void (*run)(void);
	} cases[] = {
		CASE(null_arguments), CASE(limits),	   CASE(unsupported),  CASE(busy_objects),
		CASE(shared_queue),   CASE(drain),	   CASE(overrun),      CASE(timestamps),
		CASE(batches),	      CASE(reply_address), CASE(large_region), CASE(fork),
		CASE(cancellation),   CASE(signals),
		CASE(closing_everything), CASE(daemonising), CASE(forking_while_busy),
		CASE(exiting_while_busy), CASE(calls_from_a_handler), CASE(signal_in_a_destructor),
		CASE(edges), CASE(hookable_functions), CASE(handler_inside_malloc),
		CASE(pending_cancellation), CASE(main_thread_ends_first),
	};
	for (size_t i = 0; count == 2 && i < sizeof cases / sizeof *cases; i++) {
		if (!strcmp(arguments[1], cases[i].name)) {
			cases[i].run();
			return 0;
		}
	}
	fprintf(stderr, "no such check\n");
	return 2;
}
