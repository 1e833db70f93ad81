/*
 * cm_many server|client ADDRESS CONNECTIONS ROUNDS
 *
 * In each round the client makes all the connections at once, and then ends them. Each side prints
 * the most that were established together, and its descriptors and resident memory after the
 * middle round and after the last.
 */
#include <arpa/inet.h>
#include <dirent.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static struct rdma_event_channel *channel;
static struct rdma_conn_param param = {.retry_count = 7, .rnr_retry_count = 7};

static void require(int holds, const char *what)
{
	if (holds)
		return;
	perror(what);
	exit(1);
}

static void create_qp(struct rdma_cm_id *id)
{
	static struct ibv_cq *cq;

	if (!cq)
		cq = ibv_create_cq(id->verbs, 1, NULL, NULL, 0);
	struct ibv_qp_init_attr attr = {
		.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};

	require(cq && !rdma_create_qp(id, NULL, &attr), "rdma_create_qp");
}

static void print_resources(const char *when)
{
	DIR *descriptors = opendir("/proc/self/fd");
	FILE *memory = fopen("/proc/self/statm", "r");
	long count = 0, pages;

	require(descriptors && memory && fscanf(memory, "%*d %ld", &pages) == 1, "/proc/self");
	while (readdir(descriptors))
		count++;
	printf("%s_descriptors %ld\n%s_kib %ld\n", when, count, when, pages * getpagesize() / 1024);
	closedir(descriptors);
	fclose(memory);
}

int main(int argc, char **argv)
{
	require(argc == 5, "usage");
	int client = !strcmp(argv[1], "client"), count = atoi(argv[3]), rounds = atoi(argv[4]);
	struct sockaddr_in address = {AF_INET, htons(7471), {inet_addr(argv[2])}, {0}};
	struct rdma_cm_id *listener, **ids = calloc(count, sizeof(*ids));
	int established = 0, most = 0;

	channel = rdma_create_event_channel();
	require(channel && ids, "rdma_create_event_channel");
	if (!client)
		require(!rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP) &&
				!rdma_bind_addr(listener, (void *)&address) && !rdma_listen(listener, 0),
			"listening");

	for (int round = 1; round <= rounds; round++) {
		for (int index = 0; client && index < count; index++)
			require(!rdma_create_id(channel, &ids[index], NULL, RDMA_PS_TCP) &&
					!rdma_resolve_addr(ids[index], NULL, (void *)&address, 2000),
				"resolving");
		for (int ended = 0; ended < count;) {
			struct rdma_cm_event *event;

			require(!rdma_get_cm_event(channel, &event), "rdma_get_cm_event");
			struct rdma_cm_id *id = event->id;
			enum rdma_cm_event_type kind = event->event;

			rdma_ack_cm_event(event);
			switch (kind) {
			case RDMA_CM_EVENT_ADDR_RESOLVED:
				require(!rdma_resolve_route(id, 2000), "rdma_resolve_route");
				break;
			case RDMA_CM_EVENT_ROUTE_RESOLVED:
				create_qp(id);
				require(!rdma_connect(id, &param), "rdma_connect");
				break;
			case RDMA_CM_EVENT_CONNECT_REQUEST:
				create_qp(id);
				require(!rdma_accept(id, &param), "rdma_accept");
				break;
			case RDMA_CM_EVENT_ESTABLISHED:
				if (++established > most)
					most = established;
				for (int index = 0; client && established == count && index < count; index++)
					require(!rdma_disconnect(ids[index]), "rdma_disconnect");
				break;
			case RDMA_CM_EVENT_DISCONNECTED:
				rdma_destroy_qp(id);
				require(!rdma_destroy_id(id), "rdma_destroy_id");
				established--;
				ended++;
				break;
			default:
				require(0, rdma_event_str(kind));
			}
		}
		if (round == (rounds + 1) / 2)
			print_resources("middle");
	}
	print_resources("last");
	printf("most %d\n", most);
	return 0;
}
