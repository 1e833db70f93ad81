/* one_host CASE NUMBER ADDRESS: runs a case in two processes, and fails if either does. */
#include <arpa/inet.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "pair.h"

struct board *board;
bool serves;
const char *host;
struct rdma_event_channel *events;
struct ibv_pd *pd;
struct ibv_comp_channel *channel;
struct ibv_cq *cq;

void meet(void)
{
	static long meetings;
	board->arrivals++;
	for (meetings++; board->arrivals < 2 * meetings;)
		usleep(100);
}

void stop_other(void)
{
	char path[64], state = 0;
	pid_t other = serves ? board->client : board->server;
	MUST(!kill(other, SIGSTOP));
	for (sprintf(path, "/proc/%d/stat", other); state != 'T'; usleep(100)) {
		FILE *file = fopen(path, "r");
		MUST(file && fscanf(file, "%*d %*s %c", &state) == 1 && !fclose(file));
	}
}

void continue_other(void) { MUST(!kill(serves ? board->client : board->server, SIGCONT)); }

static struct rdma_cm_id *next(enum rdma_cm_event_type kind)
{
	struct rdma_cm_event *event;
	MUST(!rdma_get_cm_event(events, &event) && event->event == kind);
	struct rdma_cm_id *id = event->id;
	MUST(!rdma_ack_cm_event(event));
	return id;
}

void expect(enum rdma_cm_event_type kind) { next(kind); }

static struct sockaddr *at(int port)
{
	static struct sockaddr_in address;
	address = (struct sockaddr_in){ .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = { inet_addr(host) } };
	return (struct sockaddr *)&address;
}

/* Each connection has a port of its own, so the client looks the server up each time. */
struct rdma_cm_id *start_connection(void)
{
	static int port = 7000;
	struct rdma_cm_id *id, *listener = NULL;
	struct rdma_conn_param depths = { .responder_resources = 16, .initiator_depth = 16, .retry_count = 7, .rnr_retry_count = 7 };
	struct ibv_qp_init_attr wishes = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = { 4096, 4096, 1, 1, 0 } };
	MUST(!rdma_create_id(events, &id, NULL, RDMA_PS_TCP));
	port++;
	MUST(!serves || (!rdma_bind_addr(listener = id, at(port)) && !rdma_listen(id, 1)));
	meet();
	if (serves) {
		id = next(RDMA_CM_EVENT_CONNECT_REQUEST);
		MUST(!rdma_create_qp(id, pd, &wishes) && !rdma_accept(id, &depths) && !rdma_destroy_id(listener));
		return id;
	}
	/* A READ that is asked for again, of a queue pair that has failed since, ends only with its retries. */
	MUST(!rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &(uint8_t){ 12 }, 1));
	MUST(!rdma_resolve_addr(id, NULL, at(port), 2000));
	expect(RDMA_CM_EVENT_ADDR_RESOLVED);
	MUST(!rdma_resolve_route(id, 2000));
	expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
	MUST(!rdma_create_qp(id, pd, &wishes) && !rdma_connect(id, &depths));
	expect(RDMA_CM_EVENT_ESTABLISHED);
	return id;
}

struct rdma_cm_id *connection(void)
{
	struct rdma_cm_id *id = start_connection();
	if (serves)
		expect(RDMA_CM_EVENT_ESTABLISHED);
	meet();
	return id;
}

void close_connection(struct rdma_cm_id *id)
{
	struct ibv_wc done;
	meet();
	MUST(serves || !rdma_disconnect(id));
	expect(RDMA_CM_EVENT_DISCONNECTED);
	rdma_destroy_qp(id);
	MUST(!rdma_destroy_id(id));
	while (ibv_poll_cq(cq, 1, &done))
		;
}

struct ibv_mr *region(size_t length)
{
	int rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_MW_BIND;
	struct ibv_mr *mr = ibv_reg_mr(pd, calloc(1, length), length, rights);
	MUST(mr);
	return mr;
}

void offer(struct ibv_mr *mr)
{
	if (serves)
		board->address = (uintptr_t)mr->addr, board->key = mr->rkey;
	meet();
}

void post(struct rdma_cm_id *id, enum ibv_wr_opcode opcode, struct ibv_mr *mr, size_t from, size_t to, uint32_t length, int flags)
{
	struct ibv_sge local = { (uintptr_t)mr->addr + from, length, mr->lkey };
	struct ibv_send_wr *bad, request = {
		.sg_list = &local, .num_sge = 1, .opcode = opcode, .send_flags = flags, .wr.rdma = { board->address + to, board->key },
	};
	MUST(!ibv_post_send(id->qp, &request, &bad));
}

void post_receive(struct rdma_cm_id *id, struct ibv_mr *mr)
{
	struct ibv_sge room = { (uintptr_t)mr->addr, 8, mr->lkey };
	struct ibv_recv_wr *bad, request = { .sg_list = &room, .num_sge = 1 };
	MUST(!ibv_post_recv(id->qp, &request, &bad));
}

struct ibv_wc completion(struct ibv_cq *from)
{
	struct ibv_wc done;
	int found;
	while (!(found = ibv_poll_cq(from, 1, &done)))
		;
	MUST(found == 1);
	return done;
}

void succeeds(void) { MUST(completion(cq).status == IBV_WC_SUCCESS); }

static const struct { const char *name; void (*run)(long); } cases[] = {
	{ "read_order", case_read_order },
	{ "window", case_window },
	{ "deregistration", case_deregistration },
	{ "xrc_queue", case_xrc_queue },
	{ "acknowledgements", case_acknowledgements },
	{ "ready_to_use", case_ready_to_use },
	{ "fairness", case_fairness },
	{ "pod", case_pod },
	{ "direct_wake", case_direct_wake },
	{ "late_ring", case_late_ring },
};

static void play(void (*run)(long), long number)
{
	struct rdma_cm_id *id;
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	if (run == case_pod) {
		int status;
		MUST(!unshare(CLONE_NEWPID));
		if (fork())
			_exit(wait(&status) < 0 || status);
		prctl(PR_SET_PDEATHSIG, SIGKILL);
	}
	*(serves ? &board->server : &board->client) = getpid();
	MUST(events = rdma_create_event_channel());
	MUST(!rdma_create_id(events, &id, NULL, RDMA_PS_TCP) && !rdma_bind_addr(id, at(0)));
	MUST((pd = ibv_alloc_pd(id->verbs)) && (channel = ibv_create_comp_channel(id->verbs)));
	MUST(cq = ibv_create_cq(id->verbs, 16384, NULL, channel, 0));
	meet();
	run(number);
	exit(0);
}

int main(int count, char **arguments)
{
	board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	for (size_t i = 0; count == 4 && i < sizeof cases / sizeof *cases; i++) {
		if (strcmp(arguments[1], cases[i].name))
			continue;
		host = arguments[3];
		for (int side = 0; side < 2; side++, serves = true)
			if (!fork())
				play(cases[i].run, atol(arguments[2]));
		for (int status; wait(&status) > 0;)
			MUST(status == 0);
		return 0;
	}
	return 2;
}
