/*
 * Runs the connection manager steps that its arguments name, and prints one line for each result.
 * Steps act on the latest id, and all ids share one channel.
 *
 *   id SPACE             makes an id: tcp, sdp or sctp
 *   reuse                sets REUSEADDR
 *   bind ADDRESS PORT    binds
 *   listen               listens
 *   connect ADDRESS PORT resolves and connects
 *   hello BYTE           makes the private data an SDP hello with this version byte
 *   serve                accepts one request
 *   event                waits for an event
 *   async                waits for an asynchronous event of the id's device
 *   devices              lists the devices
 *   destroy              destroys the id
 *   enter FILE           moves to a network namespace
 *   await FILE           waits until the file exists
 */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <rdma/rdma_cma.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static struct rdma_event_channel *channel;
static struct rdma_cm_id *id;
static unsigned char hello[68];
static struct rdma_conn_param param = {.retry_count = 7, .rnr_retry_count = 7};
static char **arguments;

static void require(int holds, const char *what)
{
	if (holds)
		return;
	perror(what);
	exit(1);
}

static const char *argument(void)
{
	require(*arguments != NULL, "an argument is missing");
	return *arguments++;
}

static const char *outcome(int result)
{
	return result ? strerrorname_np(errno) : "ok";
}

static struct sockaddr *address_argument(void)
{
	struct addrinfo *found, hints = {.ai_flags = AI_NUMERICHOST};
	const char *node = argument();

	require(!getaddrinfo(node, argument(), &hints, &found), node);
	return found->ai_addr;
}

static void print_address(const char *label, struct sockaddr *address)
{
	char text[NI_MAXHOST] = "?";

	getnameinfo(address, sizeof(struct sockaddr_storage), text, sizeof(text), NULL, 0,
		    NI_NUMERICHOST);
	printf(" %s %s", label, text);
}

/* Ids are known by the order in which they were made. */
static long number(struct rdma_cm_id *of)
{
	return (long)of->context;
}

static enum rdma_cm_event_type take_event(enum rdma_cm_event_type unremarkable)
{
	struct rdma_cm_event *event;

	require(!rdma_get_cm_event(channel, &event), "rdma_get_cm_event");
	enum rdma_cm_event_type kind = event->event;
	const unsigned char *data = event->param.conn.private_data;

	if (kind != unremarkable)
		printf("id %ld: %s %d", number(event->id),
		       rdma_event_str(kind) + strlen("RDMA_CM_EVENT_"), event->status);
	if (kind == RDMA_CM_EVENT_CONNECT_REQUEST) {
		id = event->id;
		print_address("from", rdma_get_peer_addr(id));
		print_address("to", rdma_get_local_addr(id));
		printf(" on %s", ibv_get_device_name(id->verbs->device));
		if (param.private_data)
			printf(" with %d bytes, version %#x", event->param.conn.private_data_len, data[16]);
	}
	if (kind != unremarkable)
		printf("\n");
	rdma_ack_cm_event(event);
	return kind;
}

static void create_qp(void)
{
	struct ibv_qp_init_attr attr = {.cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};

	require(!rdma_create_qp(id, NULL, &attr), "rdma_create_qp");
}

static void step_id(void)
{
	static long made;
	const char *name = argument();
	int space = !strcmp(name, "sdp") ? 0x0001 : !strcmp(name, "sctp") ? 0x0183 : RDMA_PS_TCP;

	require(!rdma_create_id(channel, &id, (void *)++made, space), "rdma_create_id");
}

static void step_reuse(void)
{
	int on = 1;

	require(!rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &on, sizeof(on)),
		"rdma_set_option");
}

static void step_bind(void)
{
	const char *result = outcome(rdma_bind_addr(id, address_argument()));

	printf("bind %s, port %d\n", result, ntohs(rdma_get_src_port(id)));
}

static void step_listen(void)
{
	printf("listen %s\n", outcome(rdma_listen(id, 0)));
}

static void step_connect(void)
{
	if (rdma_resolve_addr(id, NULL, address_argument(), 2000)) {
		printf("resolve %s\n", outcome(-1));
		return;
	}
	if (take_event(RDMA_CM_EVENT_ADDR_RESOLVED) != RDMA_CM_EVENT_ADDR_RESOLVED)
		return;
	require(!rdma_resolve_route(id, 2000), "rdma_resolve_route");
	take_event(RDMA_CM_EVENT_ROUTE_RESOLVED);
	create_qp();
	const char *result = outcome(rdma_connect(id, &param));

	printf("connect %s, port %d\n", result, ntohs(rdma_get_src_port(id)));
	if (!strcmp(result, "ok"))
		take_event(RDMA_CM_EVENT_ROUTE_RESOLVED);
}

static void step_hello(void)
{
	hello[7] = sizeof(hello);
	hello[16] = strtol(argument(), NULL, 0);
	param.private_data = hello;
	param.private_data_len = sizeof(hello);
}

static void step_event(void)
{
	take_event(RDMA_CM_EVENT_ROUTE_RESOLVED);
}

static void step_serve(void)
{
	while (take_event(RDMA_CM_EVENT_ROUTE_RESOLVED) != RDMA_CM_EVENT_CONNECT_REQUEST)
		;
	create_qp();
	require(!rdma_accept(id, &param), "rdma_accept");
	step_event();
}

static void step_async(void)
{
	struct ibv_async_event event;

	require(!ibv_get_async_event(id->verbs, &event), "ibv_get_async_event");
	printf("async: %s\n", ibv_event_type_str(event.event_type));
	ibv_ack_async_event(&event);
}

static void step_devices(void)
{
	int count;
	struct ibv_context **list = rdma_get_devices(&count);

	require(list != NULL, "rdma_get_devices");
	printf("devices:");
	for (int index = 0; index < count; index++)
		printf(" %s", ibv_get_device_name(list[index]->device));
	printf("\n");
	rdma_free_devices(list);
}

static void step_destroy(void)
{
	if (id->qp)
		rdma_destroy_qp(id);
	printf("destroy %s\n", outcome(rdma_destroy_id(id)));
}

static void step_enter(void)
{
	require(!setns(open(argument(), O_RDONLY), CLONE_NEWNET), "setns");
}

static void step_await(void)
{
	const char *file = argument();

	printf("awaiting %s\n", file);
	while (access(file, F_OK))
		usleep(5000);
}

int main(int, char **argv)
{
#define STEP(name) {#name, step_##name}
	static const struct {
		const char *name;
		void (*run)(void);
	} steps[] = {STEP(id),    STEP(reuse), STEP(bind),    STEP(listen),  STEP(connect),
		     STEP(hello), STEP(event), STEP(serve),   STEP(async),   STEP(devices),
		     STEP(enter), STEP(await), STEP(destroy), {NULL, NULL}};

	setlinebuf(stdout);
	channel = rdma_create_event_channel();
	require(channel != NULL, "rdma_create_event_channel");
	for (arguments = argv + 1; *arguments;) {
		const char *name = argument();
		size_t index = 0;

		while (steps[index].name && strcmp(steps[index].name, name))
			index++;
		require(steps[index].name != NULL, name);
		steps[index].run();
	}
	return 0;
}
