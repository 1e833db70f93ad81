/* FLUSH, atomic WRITE and null regions. */
#include "data_path.h"

/* These came after Debian 12's headers, and after its provider for Soft-RoCE. */
enum { WITH_FLUSH = 1 << 11, ACCESS_FLUSH = 1 << 8, WC_FLUSH = 8, GLOBAL = 1, RANGE = 0, REGION = 1 };
typedef void flush_function(struct ibv_qp_ex *, uint32_t, uint64_t, size_t, uint8_t, uint8_t);

static struct ibv_qp_ex *connect_with(uint64_t operations)
{
	struct ibv_qp_init_attr_ex wishes = {
		.send_cq = self.sends, .recv_cq = self.receives, .qp_type = IBV_QPT_RC, .cap = { DEPTH, DEPTH, 1, 1, 8 },
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .pd = self.domain,
		.send_ops_flags = operations,
	};
	if (requester) {
		EQUAL(ibv_destroy_qp(self.qp), 0);
		CHECK(self.qp = ibv_create_qp_ex(device, &wishes));
	}
	connect_endpoints();
	return requester ? ibv_qp_to_qp_ex(self.qp) : NULL;
}

static struct ibv_wc write_word(struct ibv_qp_ex *qp, size_t offset)
{
	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_atomic_write(qp, self.peer.key, self.peer.address + offset, self.bytes + offset);
	EQUAL(ibv_wr_complete(qp), 0);
	return next_completion(self.sends);
}

CASE(placement_atomic_write)
{
	struct ibv_qp_ex *qp = connect_with(IBV_QP_EX_WITH_ATOMIC_WRITE);
	if (requester) {
		fill(0, 1024, 0);
		for (size_t offset = 0; offset < 800; offset += 8) {
			struct ibv_wc done = write_word(qp, offset);
			EQUAL(done.status, IBV_WC_SUCCESS);
			EQUAL(done.opcode, IBV_WC_ATOMIC_WRITE);
		}
		EQUAL(write_word(qp, 804).status, IBV_WC_REM_INV_REQ_ERR);
	}
	meet();
	CHECK(requester || (holds(0, 800, 0) && is_blank(800, 64)));
}

static struct ibv_wc flush(struct ibv_qp_ex *qp, uint64_t address, size_t length, int level)
{
	flush_function *post_flush;
	memcpy(&post_flush, (char *)qp + offsetof(struct ibv_qp_ex, wr_atomic_write) + sizeof post_flush, sizeof post_flush);
	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	post_flush(qp, self.peer.key, address, length, GLOBAL, level);
	EQUAL(ibv_wr_complete(qp), 0);
	return next_completion(self.sends);
}

SPECIFIED_CASE(placement_flush)
{
	self.settings.rights |= ACCESS_FLUSH;
	EQUAL(ibv_dereg_mr(self.region), 0);
	CHECK(self.region = ibv_reg_mr(self.domain, self.bytes, BUFFER, ALL_RIGHTS | ACCESS_FLUSH));
	struct ibv_qp_ex *qp = connect_with(WITH_FLUSH | IBV_QP_EX_WITH_RDMA_WRITE);
	if (requester) {
		fill(0, 100000, 0);
		post(IBV_WR_RDMA_WRITE, piece(0, 100000), 0);
		completed(self.sends, IBV_WC_RDMA_WRITE);
		for (int round = 0; round < 50; round++) {
			struct ibv_wc done = round % 2 ? flush(qp, 0, 0, REGION) : flush(qp, self.peer.address, BUFFER, RANGE);
			EQUAL(done.status, IBV_WC_SUCCESS);
			EQUAL(done.opcode, WC_FLUSH);
		}
		EQUAL(flush(qp, self.peer.address + 1, BUFFER, RANGE).status, IBV_WC_REM_ACCESS_ERR);
	}
	meet();
	CHECK(requester || holds(0, 100000, 0));
}

SPECIFIED_CASE(null_regions)
{
	struct ibv_mr *null = ibv_alloc_null_mr(self.domain);
	CHECK(null);
	connect_endpoints();
	for (uint32_t length = 16; length <= MIB; length *= 16) {
		/* The target keeps the zeros that come first, and discards the second half. */
		struct ibv_sge nothing = { 12345, length, null->lkey };
		struct ibv_sge sent[] = { nothing, piece(0, length), piece(0, length) };
		struct ibv_sge kept[] = { piece(0, length), nothing, piece(MIB, length) };
		if (target)
			post_receive(kept, 3, 0);
		fill(0, length, 0);
		meet();
		if (requester)
			EQUAL(try_post(work(IBV_WR_SEND, sent, 3, 0)), 0);
		completed(target ? self.receives : self.sends, target ? IBV_WC_RECV : IBV_WC_SEND);
		for (uint32_t at = 0; target && at < length; at++)
			EQUAL(self.bytes[at], 0);
		CHECK(requester || holds(MIB, length, 0));
	}
	EQUAL(ibv_dereg_mr(null), 0);
}
