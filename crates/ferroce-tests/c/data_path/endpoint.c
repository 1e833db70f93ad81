/* One side's verbs objects, and the steps that cases are made of. */
#include <time.h>

#include "data_path.h"

enum { COMPLETION_WAIT_SECONDS = 30 };

struct endpoint self;

void open_endpoint(void)
{
	self = (struct endpoint){ .settings = { REMOTE_RIGHTS, .rnr_retry = 7, .retry = 7, .timeout = 18 } };
	CHECK(self.bytes = aligned_alloc(4096, BUFFER));
	blank(0, BUFFER);
	CHECK(self.domain = ibv_alloc_pd(device));
	CHECK(self.channel = ibv_create_comp_channel(device));
	CHECK(self.sends = ibv_create_cq(device, 2 * DEPTH, NULL, NULL, 0));
	CHECK(self.receives = ibv_create_cq(device, 2 * DEPTH, NULL, self.channel, 0));
	CHECK(self.region = ibv_reg_mr(self.domain, self.bytes, BUFFER, ALL_RIGHTS));
	struct ibv_qp_init_attr wishes = {
		.send_cq = self.sends, .recv_cq = self.receives, .qp_type = IBV_QPT_RC,
		.cap = { DEPTH, DEPTH, MAX_PIECES, MAX_PIECES, MAX_INLINE },
	};
	CHECK(self.qp = ibv_create_qp(self.domain, &wishes));
}

void close_endpoint(void)
{
	if (self.qp)
		EQUAL(ibv_destroy_qp(self.qp), 0);
	EQUAL(ibv_dereg_mr(self.region), 0);
	EQUAL(ibv_destroy_cq(self.sends), 0);
	EQUAL(ibv_destroy_cq(self.receives), 0);
	EQUAL(ibv_destroy_comp_channel(self.channel), 0);
	EQUAL(ibv_dealloc_pd(self.domain), 0);
	free(self.bytes);
}

void connect_endpoints(void)
{
	struct ibv_port_attr port;
	struct { union ibv_gid gid; uint32_t qp_number, mtu; } mine, theirs;
	/* Close to the top, so that the sequence numbers wrap. */
	const uint32_t first_psn = 0xfffff0;
	EQUAL(ibv_query_port(device, 1, &port), 0);
	EQUAL(ibv_query_gid(device, 1, gid_index, &mine.gid), 0);
	mine.qp_number = self.qp->qp_num;
	mine.mtu = port.active_mtu;
	swap(&mine, &theirs, sizeof mine);

	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = self.settings.rights,
		.path_mtu = mine.mtu < theirs.mtu ? mine.mtu : theirs.mtu, .dest_qp_num = theirs.qp_number,
		.rq_psn = first_psn, .sq_psn = first_psn, .max_dest_rd_atomic = 4, .max_rd_atomic = 4,
		.min_rnr_timer = 12, .timeout = self.settings.timeout, .retry_cnt = self.settings.retry,
		.rnr_retry = self.settings.rnr_retry,
		.ah_attr = { .grh = { theirs.gid, .sgid_index = gid_index, .hop_limit = 64 }, .is_global = 1, .port_num = 1 },
	};
	EQUAL(ibv_modify_qp(self.qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS), 0);
	attr.qp_state = IBV_QPS_RTR;
	EQUAL(ibv_modify_qp(self.qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
			    IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER), 0);
	attr.qp_state = IBV_QPS_RTS;
	EQUAL(ibv_modify_qp(self.qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
			    IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC), 0);
	offer(self.region);
}

void offer(const struct ibv_mr *region)
{
	swap(&(struct remote){ (uintptr_t)region->addr, region->rkey }, &self.peer, sizeof self.peer);
}

enum ibv_qp_state qp_state(void)
{
	struct ibv_qp_attr attr;
	EQUAL(ibv_query_qp(self.qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){ 0 }), 0);
	return attr.qp_state;
}

void force_error(void)
{
	EQUAL(ibv_modify_qp(self.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE), 0);
}

struct ibv_sge piece(size_t offset, uint32_t length)
{
	return (struct ibv_sge){ (uintptr_t)self.bytes + offset, length, self.region->lkey };
}

struct ibv_send_wr work(enum ibv_wr_opcode opcode, struct ibv_sge *pieces, int count, uint64_t remote_offset)
{
	struct ibv_send_wr request = { .sg_list = pieces, .num_sge = count, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED };
	if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		request.wr.atomic.remote_addr = self.peer.address + remote_offset;
		request.wr.atomic.rkey = self.peer.key;
		request.wr.atomic.compare_add = 1;
	} else {
		request.wr.rdma.remote_addr = self.peer.address + remote_offset;
		request.wr.rdma.rkey = self.peer.key;
	}
	return request;
}

int try_post(struct ibv_send_wr request)
{
	struct ibv_send_wr *bad = NULL;
	int error = ibv_post_send(self.qp, &request, &bad);
	CHECK(!error || bad == &request);
	return error;
}

void post(enum ibv_wr_opcode opcode, struct ibv_sge local, uint64_t remote_offset)
{
	EQUAL(try_post(work(opcode, &local, local.length > 0, remote_offset)), 0);
}

void post_receive(struct ibv_sge *pieces, int count, uint64_t id)
{
	struct ibv_recv_wr *bad, request = { .wr_id = id, .sg_list = pieces, .num_sge = count };
	EQUAL(ibv_post_recv(self.qp, &request, &bad), 0);
}

void receive_into(struct ibv_sge local)
{
	post_receive(&local, local.length > 0, 0);
}

struct ibv_wc next_completion(struct ibv_cq *cq)
{
	struct ibv_wc done;
	time_t start = time(NULL);
	int found;
	while (!(found = ibv_poll_cq(cq, 1, &done)) && time(NULL) - start < COMPLETION_WAIT_SECONDS)
		usleep(20);
	EQUAL(found, 1);
	EQUAL(done.qp_num, self.qp->qp_num);
	return done;
}

struct ibv_wc completed(struct ibv_cq *cq, enum ibv_wc_opcode opcode)
{
	struct ibv_wc done = next_completion(cq);
	EQUAL(done.status, IBV_WC_SUCCESS);
	EQUAL(done.opcode, opcode);
	return done;
}

bool is_empty(struct ibv_cq *cq)
{
	return ibv_poll_cq(cq, 1, &(struct ibv_wc){ 0 }) == 0;
}

static uint8_t stream(uint32_t position)
{
	return (position * 2654435761u) >> 24;
}

void fill(size_t offset, size_t length, size_t from)
{
	for (size_t i = 0; i < length; i++)
		self.bytes[offset + i] = stream(from + i);
}

bool holds(size_t offset, size_t length, size_t from)
{
	for (size_t i = 0; i < length; i++) {
		if (self.bytes[offset + i] != stream(from + i)) {
			fprintf(stderr, "byte %zu of %zu is wrong\n", i, length);
			return false;
		}
	}
	return true;
}

void blank(size_t offset, size_t length)
{
	memset(self.bytes + offset, BLANK, length);
}

bool is_blank(size_t offset, size_t length)
{
	const uint8_t *bytes = self.bytes + offset;
	return !length || (bytes[0] == BLANK && !memcmp(bytes, bytes + 1, length - 1));
}
