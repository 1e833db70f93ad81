/* Sends 100 datagrams to a queue pair at each of 198.18.0.100 down to 198.18.0.2, and ends. */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

static char message[1024];

static void require(int holds, const char *what)
{
	if (holds)
		return;
	perror(what);
	exit(1);
}

static void advance(struct ibv_qp *qp, enum ibv_qp_state state, int mask)
{
	struct ibv_qp_attr attributes = {.qp_state = state, .port_num = 1};

	require(!ibv_modify_qp(qp, &attributes, IBV_QP_STATE | mask), "ibv_modify_qp");
}

int main(int count, char **arguments)
{
	struct ibv_context *context = ibv_open_device(*ibv_get_device_list(NULL));

	require(count == 2 && context, "starting");

	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
	struct ibv_mr *mr = ibv_reg_mr(pd, message, sizeof message, 0);
	struct ibv_qp_init_attr setup = {
		.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_UD, .sq_sig_all = 1};
	struct ibv_qp *qp = ibv_create_qp(pd, &setup);

	require(mr && qp, "making a queue pair");
	advance(qp, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
	advance(qp, IBV_QPS_RTR, 0);
	advance(qp, IBV_QPS_RTS, IBV_QP_SQ_PSN);
	for (int host = 100; host >= 2; host--) {
		struct ibv_ah_attr address = {
			.grh.dgid.raw = {[10] = 0xff, 0xff, 198, 18, 0, host}, .is_global = 1, .port_num = 1};
		struct ibv_sge sge = {(uintptr_t)message, sizeof message, mr->lkey};
		struct ibv_send_wr *refused, request = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND};
		struct ibv_wc completion;

		request.wr.ud.ah = ibv_create_ah(pd, &address);
		request.wr.ud.remote_qpn = strtoul(arguments[1], NULL, 0);
		require(request.wr.ud.ah != NULL, "ibv_create_ah");
		for (int sent = 0; sent < 100; sent++) {
			require(!ibv_post_send(qp, &request, &refused), "ibv_post_send");
			while (!ibv_poll_cq(cq, 1, &completion))
				;
			require(completion.status == IBV_WC_SUCCESS, "a send");
		}
	}
	return 0;
}
