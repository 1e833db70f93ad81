/* Provokes one fault, on queue pairs of this process that talk to each other. */
#include <dlfcn.h>
#include <errno.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define CHECK(condition) \
	do { \
		if (!(condition)) { \
			printf("line %d: %s: %s\n", __LINE__, #condition, strerror(errno)); \
			exit(1); \
		} \
	} while (0)

enum { DEPTH = 500, DATAGRAMS = 200, QKEY = 7, ROUTE_HEADER = 40 };

static struct ibv_context *context;
static struct ibv_pd *domain;
static struct ibv_comp_channel *channel;
static struct ibv_cq *queue;
static struct ibv_mr *region;
static struct ibv_qp *sender, *receiver;
static struct ibv_ah_attr here = { .is_global = 1, .port_num = 1, .grh.hop_limit = 1 };
static struct { char header[ROUTE_HEADER]; long number; } slots[DEPTH + 1];

static long milliseconds(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void open_device(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	CHECK(devices && (context = ibv_open_device(devices[0])));
	ibv_free_device_list(devices);
}

static void start(struct ibv_qp *qp, struct ibv_qp *peer)
{
	struct ibv_qp_attr attr = {
		.port_num = 1, .qkey = QKEY, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer->qp_num,
		.ah_attr = here, .min_rnr_timer = 20, .timeout = 14, .retry_cnt = 2, .rnr_retry = 7,
	};
	int connected[] = {
		IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
			IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
			IBV_QP_MAX_QP_RD_ATOMIC,
	};
	int datagram[] = { IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN };
	int *masks = qp->qp_type == IBV_QPT_UD ? datagram : connected;
	for (int step = 0; step < 3; step++) {
		attr.qp_state = IBV_QPS_INIT + step;
		CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[step]));
	}
}

static void set_up(enum ibv_qp_type type, int completions)
{
	open_device();
	CHECK(!ibv_query_gid(context, 1, 0, &here.grh.dgid));
	CHECK((domain = ibv_alloc_pd(context)) && (channel = ibv_create_comp_channel(context)));
	CHECK(queue = ibv_create_cq(context, completions, NULL, channel, 0));
	CHECK(region = ibv_reg_mr(domain, slots, sizeof slots, IBV_ACCESS_LOCAL_WRITE));
	struct ibv_qp_init_attr init = {
		.send_cq = queue, .recv_cq = queue, .qp_type = type, .cap = { DEPTH, DEPTH, 1, 1, 0 },
	};
	CHECK((sender = ibv_create_qp(domain, &init)) && (receiver = ibv_create_qp(domain, &init)));
	start(sender, receiver);
	start(receiver, sender);
}

static void tear_down(void)
{
	CHECK(!ibv_destroy_qp(sender) && !ibv_destroy_qp(receiver) && !ibv_dereg_mr(region));
	CHECK(!ibv_destroy_cq(queue) && !ibv_destroy_comp_channel(channel));
	CHECK(!ibv_dealloc_pd(domain) && !ibv_close_device(context));
}

static void post_receive(int slot)
{
	struct ibv_sge piece = { (uintptr_t)&slots[slot], sizeof slots[0], region->lkey };
	struct ibv_recv_wr request = { .wr_id = slot, .sg_list = &piece, .num_sge = 1 }, *bad;
	CHECK(!ibv_post_recv(receiver, &request, &bad));
}

static void post_send(long number, struct ibv_ah *address)
{
	slots[DEPTH].number = number;
	struct ibv_sge piece = { (uintptr_t)&slots[DEPTH].number, sizeof number, region->lkey };
	struct ibv_send_wr *bad, request = {
		.wr_id = 0x77, .sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_SEND,
		.send_flags = address ? 0 : IBV_SEND_SIGNALED,
		.wr.ud = { address, receiver->qp_num, QKEY },
	};
	CHECK(!ibv_post_send(sender, &request, &bad));
}

static enum ibv_wc_status next_status(void)
{
	struct ibv_wc completion;
	while (!ibv_poll_cq(queue, 1, &completion))
		nanosleep(&(struct timespec){ .tv_nsec = 100000 }, NULL);
	return completion.status;
}

/* Prints the numbers of the datagrams that arrive, in their order. */
static void datagrams(void)
{
	set_up(IBV_QPT_UD, DEPTH);
	struct ibv_ah *address = ibv_create_ah(domain, &here);
	for (int slot = 0; slot < DEPTH; slot++)
		post_receive(slot);
	for (int number = 0; number < DATAGRAMS; number++)
		post_send(number, address);
	struct ibv_wc completion;
	for (int quiet = 0; quiet < 200; quiet++) {
		for (; ibv_poll_cq(queue, 1, &completion); quiet = 0)
			printf("%ld\n", slots[completion.wr_id].number);
		nanosleep(&(struct timespec){ .tv_nsec = 1000000 }, NULL);
	}
}

/* Prints how long one message and its acknowledgement take. */
static void message(void)
{
	set_up(IBV_QPT_RC, DEPTH);
	long began = milliseconds();
	post_receive(0);
	post_send(1, NULL);
	CHECK(!next_status() && !next_status());
	printf("%ld\n", milliseconds() - began);
	slots[DEPTH].number = 2;
	tear_down();
}

/* Prints each asynchronous event, and what it does to work. */
static void events(void)
{
	set_up(IBV_QPT_RC, DEPTH);
	post_receive(0);
	printf("%#x\n", receiver->qp_num);
	for (struct ibv_async_event event; !ibv_get_async_event(context, &event);) {
		printf("%s\n", ibv_event_type_str(event.event_type));
		if (event.event_type == IBV_EVENT_PORT_ERR)
			post_send(1, NULL);
		if (event.event_type == IBV_EVENT_PORT_ERR || event.event_type == IBV_EVENT_QP_FATAL)
			printf("%s\n", ibv_wc_status_str(next_status()));
		ibv_ack_async_event(&event);
	}
}

static void unacknowledged_cm_event(void)
{
	struct rdma_event_channel *events = rdma_create_event_channel();
	struct sockaddr_in address = { AF_INET, htons(7), { htonl(INADDR_LOOPBACK) }, { 0 } };
	struct rdma_cm_id *id;
	struct rdma_cm_event *event;
	CHECK(events && !rdma_create_id(events, &id, NULL, RDMA_PS_TCP));
	CHECK(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, 1000));
	CHECK(!rdma_get_cm_event(events, &event));
	rdma_destroy_id(id);
}

static void three_queues(void)
{
	open_device();
	for (int count = 0; count < 3; count++)
		puts(ibv_create_cq(context, 1, NULL, NULL, 0) ? "made" : strerror(errno));
}

/* Calls each function with null arguments, and prints its errno. Those that the header reaches
 * through the context's table come last, since they need the device to open.
 */
static void call_each(char **names)
{
	typedef long function(void *, void *, void *, void *, void *, void *);
	for (int in_table = 0; in_table < 2; in_table++) {
		if (in_table)
			open_device();
		for (char **name = names; *name; name++) {
			void *found = dlsym(RTLD_DEFAULT, *name);
			if ((found == NULL) != in_table)
				continue;
#define FROM(table, member) found = strcmp(*name, "ibv_" #member) ? found : (void *)table member
			FROM(context->ops., alloc_mw);
			FROM(context->ops., dealloc_mw);
			FROM(context->ops., poll_cq);
			FROM(context->ops., post_recv);
			FROM(context->ops., post_send);
			FROM(context->ops., post_srq_recv);
			FROM(context->ops., req_notify_cq);
			FROM(verbs_get_ctx(context)->, alloc_dm);
			errno = 0;
			((function *)found)(NULL, NULL, NULL, NULL, NULL, NULL);
			printf("%s %d\n", *name, errno);
		}
	}
}

int main(int count, char **words)
{
#define MODE(name) { #name, name }
	struct { const char *name; void (*run)(void); } modes[] = {
		MODE(datagrams), MODE(message), MODE(events), MODE(unacknowledged_cm_event),
		MODE(three_queues),
	};
	setlinebuf(stdout);
	CHECK(count > 1);
	for (size_t index = 0; index < sizeof modes / sizeof modes[0]; index++)
		if (!strcmp(words[1], modes[index].name))
			return modes[index].run(), 0;
	CHECK(!strcmp(words[1], "call"));
	call_each(words + 2);
}
