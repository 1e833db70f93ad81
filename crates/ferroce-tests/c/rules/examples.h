/* What the examples of docs/rules.md stand on. The test turns each into two functions. */
#include <arpa/inet.h>
#include <errno.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#define must(condition) \
	((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), _exit(1)))
#define HELPER static __attribute__((unused))
#define EXAMPLE static __attribute__((noinline)) void

enum { SIZE = 4096, ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ };
enum { SEND = IBV_WR_SEND, WRITE = IBV_WR_RDMA_WRITE, READ = IBV_WR_RDMA_READ };

struct end {
	struct ibv_qp *qp;
	struct ibv_cq *cq;
	struct ibv_mr *mr;
	char *buffer;
	struct end *peer;
};

static const char *own_address;
static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_comp_channel *channel;
static struct ibv_port_attr port;
static struct end ends[4], *a = &ends[0], *b = &ends[1], *c = &ends[2], *d = &ends[3];
/* How connect_ends makes them. */
static int cqe = 64;
static struct ibv_srq *srq;
static struct ibv_qp_cap cap = { 16, 16, 1, 1, 0 };
static struct ibv_qp_attr path = {
	.path_mtu = IBV_MTU_1024, .port_num = 1, .qp_access_flags = ACCESS, .min_rnr_timer = 1,
	.timeout = 14, .retry_cnt = 7, .rnr_retry = 7, .max_rd_atomic = 1, .max_dest_rd_atomic = 1,
	.ah_attr = { .is_global = 1, .port_num = 1, .grh.hop_limit = 64 },
};

static int routed_gid_index(void)
{
	struct ibv_gid_entry entry;
	for (int index = 0; index < port.gid_tbl_len; index++)
		if (!ibv_query_gid_ex(context, 1, index, &entry, 0) &&
		    entry.gid_type == IBV_GID_TYPE_ROCE_V2 && entry.gid.raw[0] != 0xfe)
			return index;
	return -1;
}

static void open_device(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	must(devices && (context = ibv_open_device(devices[0])) && !ibv_query_port(context, 1, &port));
	ibv_free_device_list(devices);
	must((pd = ibv_alloc_pd(context)) && (channel = ibv_create_comp_channel(context)));
	path.ah_attr.grh.sgid_index = routed_gid_index();
}

HELPER void connect_ends(struct end *one, struct end *other)
{
	const int masks[] = {
		IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
			IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
			IBV_QP_MAX_QP_RD_ATOMIC,
	};
	one->peer = other, other->peer = one;
	must(!ibv_query_gid(context, 1, path.ah_attr.grh.sgid_index, &path.ah_attr.grh.dgid));
	for (struct end *end = one; end <= other; end++) {
		must((end->buffer = calloc(1, SIZE)) && (end->mr = ibv_reg_mr(pd, end->buffer, SIZE, ACCESS)));
		must(end->cq = ibv_create_cq(context, cqe, NULL, channel, 0));
		struct ibv_qp_init_attr init = {
			.send_cq = end->cq, .recv_cq = end->cq, .srq = srq, .cap = cap, .qp_type = IBV_QPT_RC,
		};
		must(end->qp = ibv_create_qp(pd, &init));
	}
	for (struct end *end = one; end <= other; end++)
		for (int step = 0; step < 3; step++) {
			path.qp_state = IBV_QPS_INIT + step, path.dest_qp_num = end->peer->qp->qp_num;
			must(!ibv_modify_qp(end->qp, &path, IBV_QP_STATE | masks[step]));
		}
}

HELPER void post_as(struct end *end, int opcode, int flags, struct ibv_sge sge)
{
	struct ibv_send_wr *bad, request = {
		.sg_list = &sge, .num_sge = 1, .opcode = opcode, .send_flags = flags | IBV_SEND_SIGNALED,
		.wr.rdma = { (uintptr_t)end->peer->buffer, end->peer->mr->rkey },
	};
	must(!ibv_post_send(end->qp, &request, &bad));
}

HELPER struct ibv_sge piece(struct ibv_mr *mr, int length)
{
	return (struct ibv_sge){ (uintptr_t)mr->addr, length, mr->lkey };
}

#define post(end, opcode, length) post_as(end, opcode, 0, piece(end->mr, length))
#define post_fenced(end, opcode, length) post_as(end, opcode, IBV_SEND_FENCE, piece(end->mr, length))

HELPER void receive(struct end *end)
{
	struct ibv_sge sge = piece(end->mr, SIZE);
	struct ibv_recv_wr *bad, request = { .sg_list = &sge, .num_sge = 1 };
	must(!ibv_post_recv(end->qp, &request, &bad));
}

HELPER struct ibv_wc next(struct end *end)
{
	struct ibv_wc completion;
	for (int count; (count = ibv_poll_cq(end->cq, 1, &completion)) != 1; usleep(50))
		must(count == 0);
	return completion;
}

#define done(end) must(next(end).status == IBV_WC_SUCCESS)

HELPER void await_event(void)
{
	struct ibv_cq *cq;
	void *cq_context;
	must(!ibv_get_cq_event(channel, &cq, &cq_context));
}

HELPER void stop(struct end *end)
{
	must(!ibv_modify_qp(end->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
}

HELPER void resolve(const char *address)
{
	struct rdma_cm_id *id;
	struct sockaddr_in to = { AF_INET, htons(7471), { inet_addr(address) }, { 0 } };
	must(!rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
	must(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&to, 2000) && !rdma_resolve_route(id, 2000));
	rdma_destroy_id(id);
}

HELPER char *map(size_t size)
{
	return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static void tidy_up(void)
{
	for (struct end *end = a; end <= d; end++)
		if (end->qp)
			ibv_destroy_qp(end->qp);
	for (struct end *end = a; end <= d; end++) {
		if (end->cq)
			ibv_destroy_cq(end->cq);
		if (end->mr)
			ibv_dereg_mr(end->mr);
		free(end->buffer);
	}
	ibv_destroy_comp_channel(channel);
	ibv_dealloc_pd(pd);
	ibv_close_device(context);
}

struct example {
	const char *name;
	void (*run)(void);
};

/* Takes the name of an example, and the host's address. */
static int run_example(const struct example *example, char **words)
{
	alarm(50);
	own_address = words[2];
	while (strcmp(example->name, words[1]))
		example++;
	open_device();
	example->run();
	tidy_up();
	(void)b, (void)c;
	return 0;
}
