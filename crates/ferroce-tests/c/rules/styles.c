/* Programs at the edges of the rules, on both sides. */
#include <pthread.h>

#include "examples.h"

static void take_event(struct end *end)
{
	await_event();
	ibv_ack_cq_events(end->cq, 1);
}

static void poll_nothing(struct end *end)
{
	struct ibv_wc completion;
	must(ibv_poll_cq(end->cq, 1, &completion) == 0);
}

EXAMPLE arm_then_post(void)
{
	connect_ends(a, b);
	receive(a);
	for (int round = 0; round < 3; round++) {
		ibv_req_notify_cq(a->cq, 0);
		post(a, WRITE, 8);
		take_event(a), done(a);
	}
}

EXAMPLE arm_twice(void)
{
	connect_ends(a, b);
	receive(b);
	ibv_req_notify_cq(b->cq, 0);
	poll_nothing(b);
	ibv_req_notify_cq(b->cq, 0);
	post(a, SEND, 8);
	take_event(b), done(a), done(b);
}

EXAMPLE busy_after_arming(void)
{
	connect_ends(a, b);
	receive(b);
	poll_nothing(b);
	ibv_req_notify_cq(b->cq, 0);
	sleep(5);
	poll_nothing(b);
}

EXAMPLE shared_receives_with_one_id(void)
{
	struct ibv_srq *shared = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 2, 1, 0 } });
	struct ibv_mr *pool = ibv_reg_mr(pd, map(SIZE), SIZE, IBV_ACCESS_LOCAL_WRITE);
	must(shared && pool);
	srq = shared;
	connect_ends(a, b), connect_ends(c, d);
	for (int index = 0; index < 2; index++) {
		struct ibv_sge sge = { (uintptr_t)pool->addr + 512 * index, 512, pool->lkey };
		struct ibv_recv_wr *bad, request = { .sg_list = &sge, .num_sge = 1 };
		must(!ibv_post_srq_recv(shared, &request, &bad));
	}
	memset(a->buffer, 'A', SIZE);
	post(a, SEND, 400), done(a);
	post(c, SEND, 8), done(c);
	done(d), done(b);
	for (struct end *end = a; end <= d; end++)
		ibv_destroy_qp(end->qp), end->qp = NULL;
	must(!ibv_destroy_srq(shared) && !ibv_dereg_mr(pool));
}

static void receive_in(struct ibv_sge sge)
{
	struct ibv_recv_wr *bad, request = { .sg_list = &sge, .num_sge = 1 };
	must(!ibv_post_recv(b->qp, &request, &bad));
}

EXAMPLE short_receive(void)
{
	connect_ends(a, b);
	receive_in(piece(b->mr, 4));
	post(a, SEND, 8);
	must(next(b).status == IBV_WC_LOC_LEN_ERR);
}

EXAMPLE receive_without_region(void)
{
	connect_ends(a, b);
	struct ibv_mr *mr = ibv_reg_mr(pd, map(SIZE), SIZE, ACCESS);
	receive_in(piece(mr, SIZE));
	ibv_dereg_mr(mr);
	post(a, SEND, 8);
	must(next(b).status == IBV_WC_LOC_PROT_ERR);
}

static void *register_a_little(void *unused)
{
	must(!ibv_dereg_mr(ibv_reg_mr(pd, map(SIZE), SIZE, ACCESS)));
	return unused;
}

EXAMPLE refused_while_another_registers(void)
{
	pthread_t other;
	must(!ibv_reg_mr(pd, map(2 << 20), 2 << 20, ACCESS));
	must(!pthread_create(&other, NULL, register_a_little, NULL) && !pthread_join(other, NULL));
}

#define NAMED(function) { #function, function }

int main(int count, char **words)
{
	const struct example styles[] = {
		NAMED(arm_then_post), NAMED(arm_twice), NAMED(busy_after_arming),
		NAMED(shared_receives_with_one_id), NAMED(short_receive), NAMED(receive_without_region),
		NAMED(refused_while_another_registers),
	};
	must(count == 3);
	return run_example(styles, words);
}
