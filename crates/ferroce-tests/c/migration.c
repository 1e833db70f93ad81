// Streams numbered messages over one connection until it has moved to its alternate path, and for a
// while after. The receiver checks that each arrives once, in order and whole.
#include <err.h>
#include <fcntl.h>
#include <rdma/rdma_verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#define CHECK(call) ((call) ? err(1, "%s", #call) : (void)0)

enum { DEPTH = 16, WORDS = 700, MESSAGES_ON_EACH_PATH = 500 };

static uint64_t buffers[DEPTH][WORDS];

static bool has_migrated(struct rdma_cm_id *id)
{
	struct ibv_async_event event;
	while (!ibv_get_async_event(id->verbs, &event)) {
		ibv_ack_async_event(&event);
		if (event.event_type == IBV_EVENT_PATH_MIG) {
			CHECK(rdma_notify(id, IBV_EVENT_PATH_MIG));
			return true;
		}
	}
	return false;
}

static void show_path(struct rdma_cm_id *id)
{
	static const char *const states[] = { "migrated", "rearm", "armed" };
	struct ibv_qp_attr now;
	struct ibv_qp_init_attr initial;
	CHECK(ibv_query_qp(id->qp, &now, IBV_QP_AV | IBV_QP_PATH_MIG_STATE, &initial));
	printf("%s, to LID %d\n", states[now.path_mig_state], now.ah_attr.dlid);
}

static struct ibv_wc completion(struct rdma_cm_id *id, bool sending)
{
	struct ibv_wc wc;
	CHECK((sending ? rdma_get_send_comp(id, &wc) : rdma_get_recv_comp(id, &wc)) != 1);
	if (wc.status)
		errx(1, "%s", ibv_wc_status_str(wc.status));
	return wc;
}

// An empty message ends the stream.
static uint64_t send_all(struct rdma_cm_id *id, struct ibv_mr *region, bool forcing)
{
	uint64_t sent = 0, done = 0, last = UINT64_MAX;
	while (done <= last) {
		for (; sent <= last && sent < done + DEPTH; sent++) {
			uint64_t *words = buffers[sent % DEPTH];
			for (int at = 0; at < WORDS; at++)
				words[at] = sent + at;
			size_t length = sent == last ? 0 : sizeof buffers[0];
			CHECK(rdma_post_send(id, NULL, words, length, region, IBV_SEND_SIGNALED));
		}
		completion(id, true);
		if (++done == MESSAGES_ON_EACH_PATH) {
			struct ibv_qp_attr moved = { .path_mig_state = IBV_MIG_MIGRATED };
			CHECK(forcing && ibv_modify_qp(id->qp, &moved, IBV_QP_PATH_MIG_STATE));
			puts("flowing");
		}
		if (has_migrated(id))
			last = sent + MESSAGES_ON_EACH_PATH;
	}
	return last;
}

static uint64_t receive_all(struct rdma_cm_id *id, struct ibv_mr *region)
{
	uint64_t count = 0;
	bool migrated = false;
	for (; completion(id, false).byte_len; count++) {
		uint64_t *words = buffers[count % DEPTH];
		for (int at = 0; at < WORDS; at++)
			if (words[at] != count + at)
				errx(1, "message %lu is wrong at word %d", count, at);
		CHECK(rdma_post_recv(id, NULL, words, sizeof buffers[0], region));
		migrated |= has_migrated(id);
	}
	if (!migrated)
		errx(1, "the receiver was not told of a migration");
	return count;
}

int main(int argc, char **argv)
{
	if (argc != 3)
		errx(2, "usage: migration send|force|receive ADDRESS");
	setlinebuf(stdout);
	bool forcing = !strcmp(argv[1], "force"), sending = forcing || !strcmp(argv[1], "send");
	struct rdma_addrinfo *address,
		hints = { .ai_flags = sending ? 0 : RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP };
	struct ibv_qp_init_attr queues = { .cap = { DEPTH, DEPTH, 1, 1, 0 } };
	struct rdma_cm_id *id;
	CHECK(rdma_getaddrinfo(argv[2], "7471", &hints, &address));
	CHECK(rdma_create_ep(&id, address, NULL, &queues));
	if (!sending) {
		CHECK(rdma_listen(id, 1));
		CHECK(rdma_get_request(id, &id));
	}
	CHECK(fcntl(id->verbs->async_fd, F_SETFL, O_NONBLOCK));
	struct ibv_mr *region = rdma_reg_msgs(id, buffers, sizeof buffers);
	CHECK(!region);
	for (int slot = 0; slot < DEPTH && !sending; slot++)
		CHECK(rdma_post_recv(id, NULL, buffers[slot], sizeof buffers[0], region));
	CHECK(sending ? rdma_connect(id, NULL) : rdma_accept(id, NULL));
	for (int path = 0; path < id->route.num_paths; path++)
		printf("path to LID %d\n", be16toh(id->route.path_rec[path].dlid));

	show_path(id);
	uint64_t count = sending ? send_all(id, region, forcing) : receive_all(id, region);
	show_path(id);
	printf("%lu messages\n", count);
	return 0;
}
