/* Just enough of the data path to show that the QPs were set up well. */
#include "trace.h"

enum { MESSAGE = 64, GRH = 40, COMPLETION_WAIT_MS = 8000 };

struct ibv_qp_init_attr *qp_wishes(enum ibv_qp_type type)
{
	static struct ibv_qp_init_attr wishes;
	wishes = (struct ibv_qp_init_attr){ .cap = { 4, 4, 1, 1, 0 }, .qp_type = type, .sq_sig_all = 1 };
	return &wishes;
}

void add_qp(Id *id)
{
	MUST(rdma_create_qp(id, NULL, qp_wishes(id->qp_type)));
	name_qp(id->qp, id->context);
}

/* A QP of which the id knows nothing. */
struct ibv_qp *own_qp(Id *id)
{
	struct ibv_qp_init_attr *wishes = qp_wishes(id->qp_type);
	struct ibv_pd *domain = ibv_alloc_pd(id->verbs);
	wishes->send_cq = ibv_create_cq(id->verbs, 4, NULL, NULL, 0);
	wishes->recv_cq = ibv_create_cq(id->verbs, 4, NULL, NULL, 0);
	MUST(!domain || !wishes->send_cq || !wishes->recv_cq);
	struct ibv_qp *qp = ibv_create_qp(domain, wishes);
	MUST(!qp);
	name_qp(qp, id->context);
	return qp;
}

int move_qp(Id *id, struct ibv_qp *qp, enum ibv_qp_state state)
{
	struct ibv_qp_attr attr = { .qp_state = state };
	int mask;
	return rdma_init_qp_attr(id, &attr, &mask) ?: ibv_modify_qp(qp, &attr, mask);
}

static struct ibv_sge buffer(struct ibv_qp *qp, uint32_t length)
{
	void *bytes = calloc(1, length);
	struct ibv_mr *region = ibv_reg_mr(qp->pd, bytes, length, IBV_ACCESS_LOCAL_WRITE);
	MUST(!region);
	return (struct ibv_sge){ (uintptr_t)bytes, length, region->lkey };
}

void post_receive(struct ibv_qp *qp)
{
	struct ibv_sge piece = buffer(qp, GRH + MESSAGE);
	struct ibv_recv_wr *bad, work = { .wr_id = piece.addr, .sg_list = &piece, .num_sge = 1 };
	MUST(qp->srq ? ibv_post_srq_recv(qp->srq, &work, &bad) : ibv_post_recv(qp, &work, &bad));
}

void post_send(struct ibv_qp *qp, const struct rdma_ud_param *destination)
{
	struct ibv_sge piece = buffer(qp, MESSAGE);
	struct ibv_send_wr *bad, work = { .sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_SEND };
	memcpy((void *)piece.addr, pattern(), MESSAGE);
	if (destination) {
		struct ibv_ah_attr handle = destination->ah_attr;
		work.wr.ud.ah = ibv_create_ah(qp->pd, &handle);
		work.wr.ud.remote_qpn = destination->qp_num;
		work.wr.ud.remote_qkey = destination->qkey;
		MUST(!work.wr.ud.ah);
	}
	MUST(ibv_post_send(qp, &work, &bad));
}

void completion(const char *what, struct ibv_cq *cq)
{
	struct ibv_wc done;
	for (int waited = 0; ibv_poll_cq(cq, 1, &done) < 1; waited++) {
		MUST(waited == COMPLETION_WAIT_MS);
		usleep(1000);
	}
	printf("%s: %s", what, ibv_wc_status_str(done.status));
	if (done.status == IBV_WC_SUCCESS && done.opcode == IBV_WC_RECV) {
		bool datagram = done.byte_len == GRH + MESSAGE;
		const char *payload = (char *)done.wr_id + (datagram ? GRH : 0);
		printf(", %d bytes, %s", done.byte_len, memcmp(payload, pattern(), MESSAGE) ? "damaged" : "intact");
		if (datagram)
			printf(", from %s", qp_name(done.src_qp));
	}
	putchar('\n');
}

void no_completion(const char *what, struct ibv_cq *cq)
{
	struct ibv_wc done;
	settle();
	say("%s: %d completions", what, ibv_poll_cq(cq, 1, &done));
}

void transfer(struct ibv_qp *from, struct ibv_qp *to, const struct rdma_ud_param *destination)
{
	post_receive(to);
	post_send(from, destination);
	completion("send", from->send_cq);
	completion("receive", to->recv_cq);
}
