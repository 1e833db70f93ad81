/* When a peer may read and write memory, and when it no longer does. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "pair.h"

enum { ROUNDS = 40, SECRET = 0x5e };

/* The client READs a version, the data and the version again, while the server changes them. */
void case_read_order(long length)
{
	struct rdma_cm_id *id = connection();
	struct ibv_mr *mr = region(length + 16);
	volatile uint64_t *data = mr->addr, *version = data + length / 8;
	offer(mr);
	for (uint64_t next = 2; serves && !board->flag; next += 2) {
		*version = next - 1;
		__sync_synchronize();
		for (long i = 0; i < length / 8; i += 8)
			data[i] = next;
		__sync_synchronize();
		*version = next;
		usleep(rand() % 1000);
	}
	for (int snapshots = 0; !serves && snapshots < 200;) {
		post(id, IBV_WR_RDMA_READ, mr, length, length, 8, 0);
		post(id, IBV_WR_RDMA_READ, mr, 0, 0, length, 0);
		post(id, IBV_WR_RDMA_READ, mr, length + 8, length, 8, SIGNALED);
		succeeds();
		if (version[0] != version[1] || version[0] % 2)
			continue;
		for (long i = 0; i < length / 8; i += 8)
			MUST(data[i] == version[0]);
		snapshots++;
	}
	board->flag = 1;
	meet();
}

/* Keeps requests in flight until one fails, and raises the flag after the first. */
static void stream(struct rdma_cm_id *id, enum ibv_wr_opcode opcode, struct ibv_mr *mr, long round)
{
	for (int i = 0; i < 4; i++)
		post(id, opcode, mr, 0, 0, MIB, SIGNALED);
	while (completion(cq).status == IBV_WC_SUCCESS) {
		board->flag = round;
		post(id, opcode, mr, 0, 0, MIB, SIGNALED);
	}
	MUST(board->flag == round);
}

static void await_stream(long round)
{
	while (board->flag != round)
		usleep(50);
	usleep(rand() % 200);
}

/* From the end, where a copy gets last. */
static void mark(struct ibv_mr *mr, char value)
{
	for (size_t i = mr->length; i > 0; i -= 4096)
		((volatile char *)mr->addr)[i - 16] = value;
}

static bool is_marked(struct ibv_mr *mr, char value)
{
	for (size_t i = mr->length; i > 0; i -= 4096)
		if (((volatile char *)mr->addr)[i - 16] != value)
			return false;
	return true;
}

/* Binds a window to `mr`, or with a length of 0 closes it. */
static void bind_window(struct ibv_qp *qp, struct ibv_mw *window, struct ibv_mr *mr, size_t length)
{
	struct ibv_mw_bind_info range = { mr, (uintptr_t)mr->addr, length, IBV_ACCESS_REMOTE_WRITE };
	struct ibv_send_wr *bad, request = { .opcode = length ? IBV_WR_BIND_MW : IBV_WR_LOCAL_INV, .send_flags = SIGNALED };
	request.invalidate_rkey = window->rkey;
	request.bind_mw.mw = window, request.bind_mw.rkey = window->rkey, request.bind_mw.bind_info = range;
	if (window->type == IBV_MW_TYPE_1)
		MUST(!ibv_bind_mw(qp, window, &(struct ibv_mw_bind){ 0, SIGNALED, range }));
	else
		MUST(!ibv_post_send(qp, &request, &bad));
	succeeds();
}

/* The server closes a window, from another queue pair, while the client WRITEs through it. */
void case_window(long type)
{
	struct rdma_cm_id *other = connection();
	struct ibv_mr *mr = region(MIB);
	for (long round = 1; round <= ROUNDS; round++) {
		struct rdma_cm_id *id = connection();
		struct ibv_mw *window = ibv_alloc_mw(pd, type);
		if (serves) {
			bind_window(id->qp, window, mr, MIB);
			board->address = (uintptr_t)mr->addr, board->key = window->rkey;
		}
		meet();
		if (serves) {
			await_stream(round);
			bind_window(other->qp, window, mr, 0);
			mark(mr, SECRET);
		} else {
			stream(id, IBV_WR_RDMA_WRITE, mr, round);
		}
		close_connection(id);
		MUST((!serves || is_marked(mr, SECRET)) && !ibv_dealloc_mw(window));
	}
}

/* The server deregisters what the client READs, perhaps while that is stopped, and stores a secret. */
void case_deregistration(long stops)
{
	for (long round = 1; round <= ROUNDS; round++) {
		struct rdma_cm_id *id = connection();
		struct ibv_mr *mr = region(MIB), before = *mr;
		offer(mr);
		if (serves) {
			await_stream(round);
			if (stops)
				stop_other();
			MUST(!ibv_dereg_mr(mr));
			mark(&before, SECRET);
			continue_other();
		} else {
			stream(id, IBV_WR_RDMA_READ, mr, round);
			MUST(!memchr(mr->addr, SECRET, MIB));
		}
		close_connection(id);
	}
}

/* The server destroys an XRC queue while a long SEND arrives in its receive. */
void case_xrc_queue(long length)
{
	struct rdma_addrinfo *found, hints = {
		.ai_flags = serves ? RAI_PASSIVE : 0, .ai_port_space = RDMA_PS_IB, .ai_qp_type = serves ? IBV_QPT_XRC_RECV : IBV_QPT_XRC_SEND,
	};
	struct rdma_cm_id *id;
	struct ibv_mr *mr = region(length);
	struct ibv_sge whole = { (uintptr_t)mr->addr, length, mr->lkey };
	MUST(!rdma_getaddrinfo(host, "6999", &hints, &found) && !rdma_create_ep(&id, found, NULL, NULL));
	MUST(!serves || !rdma_listen(id, 1));
	meet();
	if (!serves) {
		struct ibv_qp_init_attr wishes = { .send_cq = cq, .qp_type = IBV_QPT_XRC_SEND, .cap = { 1, 0, 1, 0, 0 } };
		struct ibv_send_wr *bad, request = { .sg_list = &whole, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = SIGNALED };
		memset(mr->addr, 1, length);
		MUST(!rdma_create_qp(id, pd, &wishes) && !rdma_connect(id, NULL));
		request.qp_type.xrc.remote_srqn = board->key;
		MUST(!ibv_post_send(id->qp, &request, &bad));
		board->flag = completion(cq).status;
		return meet();
	}
	struct ibv_xrcd_init_attr private = { IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT };
	struct ibv_xrcd *domain = ibv_open_xrcd(pd->context, &private);
	struct ibv_srq *queue = ibv_create_srq_ex(pd->context, &(struct ibv_srq_init_attr_ex){
		.attr = { 1, 1, 0 }, .srq_type = IBV_SRQT_XRC, .pd = pd, .xrcd = domain, .cq = cq,
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ });
	struct ibv_recv_wr *bad, receive = { .sg_list = &whole, .num_sge = 1 };
	struct ibv_qp_init_attr_ex target = { .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = domain };
	MUST(queue && !ibv_get_srq_num(queue, &board->key) && !ibv_post_srq_recv(queue, &receive, &bad));
	MUST(!rdma_get_request(id, &id) && !rdma_create_qp_ex(id, &target) && !rdma_accept(id, NULL));
	volatile char *bytes = mr->addr;
	while (!bytes[0])
		;
	MUST(!ibv_destroy_srq(queue));
	bool was_whole = bytes[length - 1];
	mark(mr, SECRET);
	meet();
	MUST(is_marked(mr, SECRET) && was_whole == (board->flag == IBV_WC_SUCCESS));
}
