/* cm_calls CASE: uses of librdmacm that the comparison with Linux leaves out. Exits 0 if all holds. */
#include <arpa/inet.h>
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(claim) \
	((claim) ? (void)0 : (fprintf(stderr, "line %d: %s (%m)\n", __LINE__, #claim), exit(1)))
#define FAILS(call, number) CHECK((call) == -1 && errno == (number))

/* Newer than Debian 12's header. */
enum { ADDRINFO_RESOLVED = 16, USER = 18, SA = 0x10 };

static struct rdma_event_channel *channel;
static struct sockaddr_in address = {.sin_family = AF_INET};

static struct rdma_cm_id *new_id(struct rdma_event_channel *on)
{
	struct rdma_cm_id *id;

	CHECK(!rdma_create_id(on, &id, NULL, RDMA_PS_TCP));
	return id;
}

static struct rdma_cm_id *new_listener(struct rdma_event_channel *on)
{
	struct rdma_cm_id *id = new_id(on);

	CHECK(!rdma_bind_addr(id, (void *)&address) && !rdma_listen(id, 0));
	return id;
}

static struct rdma_cm_id *expect(int kind)
{
	struct rdma_cm_event *event;

	CHECK(!rdma_get_cm_event(channel, &event) && (int)event->event == kind);
	struct rdma_cm_id *id = event->id;

	rdma_ack_cm_event(event);
	return id;
}

static struct rdma_cm_id *new_route(void)
{
	struct rdma_cm_id *id = new_id(channel);

	CHECK(!rdma_resolve_addr(id, NULL, (void *)&address, 1000));
	CHECK(!rdma_resolve_route(expect(RDMA_CM_EVENT_ADDR_RESOLVED), 1000));
	return expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
}

static void create_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr attr = {.cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};

	CHECK(!rdma_create_qp(id, NULL, &attr));
}

/* Returns the passive side. */
static struct rdma_cm_id *connect_to_listener(struct rdma_cm_id *client)
{
	CHECK(!rdma_connect(client, NULL));
	struct rdma_cm_id *server = expect(RDMA_CM_EVENT_CONNECT_REQUEST);

	create_qp(server);
	CHECK(!rdma_accept(server, NULL));
	CHECK(expect(RDMA_CM_EVENT_ESTABLISHED) == client);
	return expect(RDMA_CM_EVENT_ESTABLISHED);
}

static int is_readable(void)
{
	return poll(&(struct pollfd){channel->fd, POLLIN, 0}, 1, 0);
}

static int descriptors(void)
{
	DIR *directory = opendir("/proc/self/fd");
	int count = 0;

	while (readdir(directory))
		count++;
	closedir(directory);
	return count;
}

static void user_events(void)
{
	int (*write_event)(struct rdma_cm_id *, int, int, uint64_t) =
		dlvsym(RTLD_DEFAULT, "rdma_write_cm_event", "RDMACM_1.4");
	struct rdma_cm_id *id = new_id(channel);
	struct rdma_cm_event *event;
	uint64_t argument;

	FAILS(write_event(id, RDMA_CM_EVENT_ESTABLISHED, 0, 0), EINVAL);
	CHECK(!write_event(id, USER, -5, 0x1122334455667788) && !rdma_get_cm_event(channel, &event));
	memcpy(&argument, &event->param, sizeof(argument));
	CHECK(event->id == id && (int)event->event == USER && event->status == -5);
	CHECK(argument == 0x1122334455667788);
}

static void address_information(void)
{
	int (*resolve)(struct rdma_cm_id *, const char *, const char *, struct rdma_addrinfo *) =
		dlvsym(RTLD_DEFAULT, "rdma_resolve_addrinfo", "RDMACM_1.4");
	int (*query)(struct rdma_cm_id *, struct rdma_addrinfo **) =
		dlvsym(RTLD_DEFAULT, "rdma_query_addrinfo", "RDMACM_1.4");
	struct rdma_cm_id *id = new_id(channel);
	struct rdma_addrinfo *found, hints = {.ai_flags = SA};

	FAILS(query(id, &found), ENOENT);
	FAILS(resolve(id, NULL, "service", &hints), EOPNOTSUPP);
	hints.ai_flags = RAI_NUMERICHOST;
	FAILS(resolve(id, "no address", "7471", &hints), ENOENT);
	CHECK(!resolve(id, "127.0.0.1", "7471", NULL));
	FAILS(resolve(id, "127.0.0.1", "7471", NULL), EBUSY);
	CHECK(!query(expect(ADDRINFO_RESOLVED), &found) && found->ai_port_space == RDMA_PS_TCP);
	CHECK(found->ai_dst_len == sizeof(address));
	CHECK(!memcmp(found->ai_dst_addr, &address, sizeof(address)));
	found->ai_dst_len = sizeof(struct sockaddr_in6);
	FAILS(rdma_create_ep(&id, found, NULL, NULL), EINVAL);
	rdma_freeaddrinfo(found);
}

static void *await_event(void *unused)
{
	expect(-1);
	return unused;
}

static void *await_request(void *listener)
{
	struct rdma_cm_id *id;

	CHECK(!rdma_get_request(listener, &id));
	return NULL;
}

static void cancellation(void)
{
	CHECK(!rdma_destroy_id(new_listener(NULL)));
	int before = descriptors();
	struct rdma_cm_id *listener = new_listener(NULL);
	pthread_t threads[2];
	void *result;

	CHECK(!pthread_create(&threads[0], NULL, await_event, NULL));
	CHECK(!pthread_create(&threads[1], NULL, await_request, listener));
	usleep(100000);
	for (int index = 0; index < 2; index++) {
		CHECK(!pthread_cancel(threads[index]) && !pthread_join(threads[index], &result));
		CHECK(result == PTHREAD_CANCELED);
	}
	CHECK(!rdma_destroy_id(listener));
	rdma_destroy_event_channel(channel);
	CHECK(descriptors() == before - 1);
}

static void ignore(int)
{
}

static void interruption(void)
{
	struct itimerval often = {{0, 20000}, {0, 20000}};
	struct rdma_cm_event *event;

	CHECK(!sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL));
	CHECK(!setitimer(ITIMER_REAL, &often, NULL));
	FAILS(rdma_get_cm_event(channel, &event), EINTR);
}

static void channel_with_ids(void)
{
	struct rdma_event_channel *other = rdma_create_event_channel();
	struct rdma_cm_id *listener = new_listener(other);

	rdma_destroy_event_channel(other);
	new_listener(channel);
	CHECK(!rdma_destroy_id(listener));
}

/* As in rping, whose event thread may come back for more just too late. */
static void late_reader(void)
{
	pthread_t thread;

	rdma_destroy_event_channel(channel);
	CHECK(!pthread_create(&thread, NULL, await_event, NULL));
	usleep(100000);
	CHECK(!pthread_cancel(thread) && !pthread_join(thread, NULL));
}

static void discarded_events(void)
{
	enum { COUNT = 100, KEPT = 37 };
	struct rdma_cm_id *ids[COUNT];

	for (int index = 0; index < COUNT; index++)
		CHECK(!rdma_resolve_addr(ids[index] = new_id(channel), NULL, (void *)&address, 1000));
	for (int index = 0; index < COUNT; index++)
		CHECK(index == KEPT || !rdma_destroy_id(ids[index]));
	CHECK(is_readable() && expect(RDMA_CM_EVENT_ADDR_RESOLVED) == ids[KEPT] && !is_readable());
}

/* Some programs fill in id->qp themselves, and destroy it with the verb. */
static void assigned_qp(void)
{
	new_listener(channel);
	struct rdma_cm_id *client = new_route();
	struct ibv_cq *cq = ibv_create_cq(client->verbs, 2, NULL, NULL, 0);
	struct ibv_qp_init_attr attr = {
		.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};

	CHECK((client->qp = ibv_create_qp(client->pd, &attr)));
	struct rdma_cm_id *server = connect_to_listener(client);

	CHECK(client->qp->state == IBV_QPS_RTS && !ibv_destroy_qp(client->qp));
	CHECK(!rdma_disconnect(client) && expect(RDMA_CM_EVENT_DISCONNECTED) == server);
	CHECK(!rdma_destroy_id(client));
}

static void forked_child(void)
{
	struct rdma_cm_id *listener = new_listener(channel), *client = new_route();
	struct rdma_cm_event *event;
	int status;

	create_qp(client);
	connect_to_listener(client);
	if (!fork()) {
		FAILS(rdma_disconnect(client), EBADF);
		FAILS(rdma_get_cm_event(channel, &event), EBADF);
		rdma_destroy_qp(client);
		CHECK(!rdma_destroy_id(client) && !rdma_destroy_id(listener));
		rdma_destroy_event_channel(channel);
		channel = rdma_create_event_channel();
		create_qp(client = new_route());
		CHECK(!rdma_connect(client, NULL) && expect(RDMA_CM_EVENT_REJECTED));
		exit(0);
	}
	CHECK(!rdma_reject(expect(RDMA_CM_EVENT_CONNECT_REQUEST), NULL, 0));
	CHECK(wait(&status) > 0 && status == 0 && !is_readable());
}

static void synchronous_leave(void)
{
	struct sockaddr_in group = {.sin_family = AF_INET, .sin_addr = {inet_addr("239.1.1.1")}};
	struct rdma_cm_id *id;

	CHECK(!rdma_create_id(NULL, &id, NULL, RDMA_PS_UDP) && !rdma_bind_addr(id, (void *)&address));
	CHECK(!rdma_join_multicast(id, (void *)&group, &group));
	CHECK(id->event->param.ud.private_data == &group);
	CHECK(!rdma_leave_multicast(id, (void *)&group) && !rdma_destroy_id(id));
}

static void given_path(void)
{
	new_listener(channel);
	struct rdma_cm_id *id = new_id(channel);
	struct ibv_path_data data = {.path = {.pkey = 0xffff, .mtu = IBV_MTU_512, .packetlifetime = 16}};

	CHECK(!rdma_resolve_addr(id, NULL, (void *)&address, 1000));
	expect(RDMA_CM_EVENT_ADDR_RESOLVED);
	data.path.sgid = id->route.addr.addr.ibaddr.sgid;
	data.path.dgid = id->route.addr.addr.ibaddr.dgid;
	FAILS(rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &data, sizeof(data)), EINVAL);
	data.flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL;
	FAILS(rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &data, sizeof(data) - 1), EINVAL);
	CHECK(!rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &data, sizeof(data)));
	create_qp(expect(RDMA_CM_EVENT_ROUTE_RESOLVED));
	CHECK(connect_to_listener(id)->route.path_rec->mtu == IBV_MTU_512);
}

static void *destroy(void *id)
{
	CHECK(!rdma_destroy_id(id));
	return NULL;
}

static void unacknowledged(void)
{
	struct rdma_cm_id *id = new_route();
	struct rdma_cm_event *event;
	pthread_t thread;

	CHECK(!rdma_connect(id, &(struct rdma_conn_param){.qp_num = 2}));
	CHECK(!rdma_get_cm_event(channel, &event) && !pthread_create(&thread, NULL, destroy, id));
	while (access("acknowledge", F_OK))
		usleep(5000);
	CHECK(pthread_tryjoin_np(thread, NULL) == EBUSY);
	CHECK(!rdma_ack_cm_event(event) && !pthread_join(thread, NULL));
}

int main(int argc, char **argv)
{
#define CASE(name) {#name, name}
	static const struct {
		const char *name;
		void (*run)(void);
	} cases[] = {CASE(user_events),      CASE(address_information), CASE(cancellation),
		     CASE(interruption),     CASE(channel_with_ids),    CASE(discarded_events),
		     CASE(assigned_qp),      CASE(forked_child),        CASE(synchronous_leave),
		     CASE(given_path),       CASE(unacknowledged),      CASE(late_reader)};

	address.sin_port = htons(7471);
	address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
	CHECK(argc == 2 && (channel = rdma_create_event_channel()));
	for (size_t index = 0; index < sizeof(cases) / sizeof(*cases); index++)
		if (!strcmp(cases[index].name, argv[1]))
			return cases[index].run(), 0;
	return 2;
}
