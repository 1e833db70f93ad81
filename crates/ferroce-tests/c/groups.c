/*
 * groups send ADDRESS GROUP...   sends each IPv4 group its own name, from this address
 * groups hear ADDRESS GROUP...   joins them, and prints each datagram with the group that it came as
 */
#include <arpa/inet.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SLOTS = 512, ROUTE_HEADER = 40 };

static struct {
	unsigned char header[ROUTE_HEADER];
	char name[24];
} slots[SLOTS];

static void require(int holds, const char *what)
{
	if (holds)
		return;
	perror(what);
	exit(1);
}

static struct sockaddr *address(const char *text)
{
	static struct sockaddr_in parsed = {.sin_family = AF_INET};

	require(inet_pton(AF_INET, text, &parsed.sin_addr) == 1, text);
	return (struct sockaddr *)&parsed;
}

static struct rdma_ud_param join(struct rdma_cm_id *id, const char *group, int only_sends)
{
	struct rdma_cm_event *event;
	struct rdma_cm_join_mc_attr_ex how = {
		.comp_mask = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS,
		.join_flags = only_sends ? RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER : 0,
		.addr = address(group),
	};

	require(!rdma_join_multicast_ex(id, &how, NULL) && !rdma_get_cm_event(id->channel, &event), group);
	require(event->event == RDMA_CM_EVENT_MULTICAST_JOIN, rdma_event_str(event->event));
	struct rdma_ud_param joined = event->param.ud;

	rdma_ack_cm_event(event);
	return joined;
}

static void send_name(struct rdma_cm_id *id, char *group)
{
	struct rdma_ud_param to = join(id, group, 1);
	struct ibv_sge name = {(uintptr_t)group, strlen(group), 0};
	struct ibv_send_wr *bad, request = {
		.sg_list = &name,
		.num_sge = 1,
		.opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE,
		.wr.ud = {ibv_create_ah(id->pd, &to.ah_attr), to.qp_num, to.qkey},
	};
	struct ibv_wc done;

	require(request.wr.ud.ah && !ibv_post_send(id->qp, &request, &bad), "sending");
	require(rdma_get_send_comp(id, &done) == 1 && !done.status, "the send's completion");
}

static void hear(struct rdma_cm_id *id, char **groups)
{
	struct ibv_mr *region = rdma_reg_msgs(id, slots, sizeof(slots));
	struct ibv_wc done;

	for (int slot = 0; slot < SLOTS; slot++)
		require(!rdma_post_recv(id, NULL, &slots[slot], sizeof(slots[slot]), region), "receiving");
	while (*groups)
		join(id, *groups++, 0);
	printf("joined\n");
	for (int slot = 0; slot < SLOTS && rdma_get_recv_comp(id, &done) == 1; slot++) {
		/* An IPv4 header ends with the group, and an MGID with its low 28 bits. */
		const unsigned char *as = slots[slot].header + ROUTE_HEADER - 4;

		printf("%s as %d.%d.%d.%d\n", slots[slot].name, as[0] | 0xe0, as[1], as[2], as[3]);
	}
}

int main(int, char **argv)
{
	struct ibv_qp_init_attr attr = {.cap = {1, SLOTS, 1, 1, 32}, .qp_type = IBV_QPT_UD};
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *id;

	setlinebuf(stdout);
	require(channel && !rdma_create_id(channel, &id, NULL, RDMA_PS_UDP), "rdma_create_id");
	require(!rdma_bind_addr(id, address(argv[2])) && !rdma_create_qp(id, NULL, &attr), "setting up");
	if (!strcmp(argv[1], "hear"))
		hear(id, argv + 3);
	else
		for (char **group = argv + 3; *group; group++)
			send_name(id, *group);
	return 0;
}
