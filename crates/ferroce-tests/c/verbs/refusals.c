/* Calls that must fail, each with its standard error. */
#include <sys/mman.h>

#include "rig.h"

void check_null_arguments(void)
{
	struct rig rig = open_rig();
	struct ibv_qp *qp = make_qp(&rig, qp_defaults(&rig, IBV_QPT_RC));
	REFUSED(ibv_open_device(NULL), EINVAL);
	REFUSED(ibv_alloc_pd(NULL), EINVAL);
	REFUSED(ibv_create_qp(rig.pd, NULL), EINVAL);
	REFUSED(ibv_create_ah(rig.pd, NULL), EINVAL);
	CHECK(ibv_query_device(rig.context, NULL) == EINVAL);
	CHECK(ibv_dereg_mr(NULL) == EINVAL);
	CHECK(ibv_modify_qp(qp, NULL, IBV_QP_STATE) == EINVAL);
	CHECK(ibv_query_gid(rig.context, 1, 0, NULL) == -1 && errno == EINVAL);
	CHECK(ibv_poll_cq(rig.cq, 1, NULL) < 0);
}

void check_limits(void)
{
	struct rig rig = open_rig();
	struct ibv_device_attr device;
	CHECK(!ibv_query_device(rig.context, &device));

	REFUSED(ibv_create_cq(rig.context, device.max_cqe + 1, NULL, NULL, 0), EINVAL);
	struct ibv_qp_cap too_large[] = {
		{ .max_send_wr = device.max_qp_wr + 1 }, { .max_recv_wr = device.max_qp_wr + 1 },
		{ .max_send_sge = device.max_sge + 1 },	 { .max_recv_sge = device.max_sge + 1 },
		{ .max_inline_data = 1025 },
	};
	struct ibv_qp_init_attr_ex attr = qp_defaults(&rig, IBV_QPT_RC);
	for (size_t i = 0; i < sizeof too_large / sizeof *too_large; i++) {
		attr.cap = too_large[i];
		REFUSED(ibv_create_qp_ex(rig.context, &attr), EINVAL);
	}
	attr.cap = (struct ibv_qp_cap){ device.max_qp_wr, device.max_qp_wr, device.max_sge,
					device.max_sge, 1024 };
	CHECK(!ibv_destroy_qp(make_qp(&rig, attr)));
	struct ibv_srq_init_attr shared = { .attr = { device.max_srq_wr + 1, 1, 0 } };
	REFUSED(ibv_create_srq(rig.pd, &shared), EINVAL);

	char *pages = mmap(NULL, 8192, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(pages != MAP_FAILED && !munmap(pages + 4096, 4096));
	REFUSED(ibv_reg_mr(rig.pd, pages, 8192, 0), EFAULT);
	REFUSED(ibv_reg_mr(rig.pd, pages, 4096, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	REFUSED(ibv_reg_mr(rig.pd, rig.buffer, 64, IBV_ACCESS_REMOTE_WRITE), EINVAL);

	struct ibv_mr *lazy = ibv_reg_mr(rig.pd, pages, 4096, IBV_ACCESS_ON_DEMAND);
	CHECK(lazy);
	struct ibv_sge range = { (uintptr_t)pages, 4096, lazy->lkey };
	CHECK(!ibv_advise_mr(rig.pd, IBV_ADVISE_MR_ADVICE_PREFETCH, 0, &range, 1));
	CHECK(ibv_advise_mr(rig.pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, 0, &range, 1) == EPERM);
	struct ibv_pd *other = ibv_alloc_pd(rig.context);
	CHECK(ibv_advise_mr(other, IBV_ADVISE_MR_ADVICE_PREFETCH, 0, &range, 1) == EPERM);
	range.length++;
	CHECK(ibv_advise_mr(rig.pd, IBV_ADVISE_MR_ADVICE_PREFETCH, 0, &range, 1) == EFAULT);
	CHECK(!ibv_dereg_mr(lazy));
	CHECK(ibv_advise_mr(rig.pd, IBV_ADVISE_MR_ADVICE_PREFETCH, 0, &range, 1) == ENOENT);

	struct ibv_qp *qp = make_qp(&rig, qp_defaults(&rig, IBV_QPT_RC));
	connect_to(&rig, qp, qp->qp_num);
	struct ibv_recv_wr requests[DEPTH + 1] = {}, *bad = NULL;
	for (int i = 0; i < DEPTH; i++)
		requests[i].next = &requests[i + 1];
	CHECK(ibv_post_recv(qp, requests, &bad) == ENOMEM && bad == &requests[DEPTH]);
}

void check_unsupported(void)
{
	struct rig rig = open_rig();
	struct ibv_qp_init_attr_ex attr = qp_defaults(&rig, IBV_QPT_RAW_PACKET);
	REFUSED(ibv_create_qp_ex(rig.context, &attr), EOPNOTSUPP);
	attr = qp_defaults(&rig, IBV_QPT_RC);
	struct ibv_qp *qp = make_qp(&rig, attr);
	attr.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
	attr.send_ops_flags = IBV_QP_EX_WITH_TSO;
	REFUSED(ibv_create_qp_ex(rig.context, &attr), EOPNOTSUPP);
	REFUSED(ibv_reg_dmabuf_mr(rig.pd, 0, 4096, 0, -1, 0), EOPNOTSUPP);
	REFUSED(ibv_import_device(rig.context->cmd_fd), EOPNOTSUPP);
	REFUSED(ibv_create_flow(qp, &(struct ibv_flow_attr){}), EOPNOTSUPP);
	REFUSED(ibv_create_wq(rig.context, &(struct ibv_wq_init_attr){}), EOPNOTSUPP);
	CHECK(ibv_query_ece(qp, &(struct ibv_ece){}) == EOPNOTSUPP);
	CHECK(ibv_modify_cq(rig.cq, &(struct ibv_modify_cq_attr){}) == EOPNOTSUPP);
}

void check_busy_objects(void)
{
	struct rig rig = open_rig();
	struct ibv_comp_channel *channel = ibv_create_comp_channel(rig.context);
	struct ibv_qp_init_attr_ex attr = qp_defaults(&rig, IBV_QPT_RC);
	CHECK(attr.send_cq = ibv_create_cq(rig.context, 1, NULL, channel, 0));
	struct ibv_qp *qp = make_qp(&rig, attr);
	CHECK(ibv_destroy_comp_channel(channel) == EBUSY);
	CHECK(ibv_destroy_cq(attr.send_cq) == EBUSY);
	CHECK(ibv_dealloc_pd(rig.pd) == EBUSY);

	struct ibv_dm *dm = ibv_alloc_dm(rig.context, &(struct ibv_alloc_dm_attr){ .length = 64 });
	struct ibv_mr *mr = ibv_reg_dm_mr(rig.pd, dm, 0, 64, IBV_ACCESS_ZERO_BASED);
	CHECK(mr && ibv_free_dm(dm) == EBUSY);

	CHECK(!ibv_dereg_mr(mr) && !ibv_free_dm(dm) && !ibv_destroy_qp(qp));
	CHECK(!ibv_destroy_cq(attr.send_cq) && !ibv_destroy_comp_channel(channel));
	close_rig(&rig);
}
