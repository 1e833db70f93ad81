/* Fork, thread cancellation and signals. */
#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>

#include "rig.h"

static void exchange(struct rig *rig, struct ibv_qp *qp)
{
	CHECK(!post_receive(qp, piece(rig, 64, 8)) && !post_send(qp, piece(rig, 128, 8)));
	expect_successes(rig->cq, 2);
}

static void be_child(int kind, struct rig *rig, struct ibv_qp *qp)
{
	CHECK(!strcmp(rig->buffer, "registered"));
	if (kind == 0) {
		execlp("true", "true", NULL);
		CHECK(!"exec");
	} else if (kind == 1) {
		CHECK(post_send(qp, piece(rig, 0, 8)) == EBADF);
		CHECK(!ibv_destroy_qp(qp));
		close_rig(rig);
	} else if (kind == 2) {
		/* From the parent's device, as a server that forks for each client does. */
		CHECK(ibv_alloc_pd(ibv_open_device(rig->context->device)));
		struct rig own = open_rig();
		qp = make_qp(&own, qp_defaults(&own, IBV_QPT_RC));
		connect_to(&own, qp, qp->qp_num);
		exchange(&own, qp);
	}
	exit(0);
}

/* The parent's peer is another process, and both keep talking while children come and go. */
void check_fork(void)
{
	enum { ROUNDS = 40 };
	int up[2], down[2], status;
	CHECK(!pipe(up) && !pipe(down) && !ibv_fork_init());
	pid_t peer = fork();
	struct rig rig = open_rig();
	struct ibv_qp *qp = make_qp(&rig, qp_defaults(&rig, IBV_QPT_RC));
	uint32_t number;
	CHECK(write(peer ? down[1] : up[1], &qp->qp_num, 4) == 4);
	CHECK(read(peer ? up[0] : down[0], &number, 4) == 4);
	connect_to(&rig, qp, number);
	strcpy(rig.buffer, "registered");

	for (int round = 0; round < ROUNDS; round++) {
		pid_t child = peer ? fork() : -1;
		if (!child)
			be_child(round % 4, &rig, qp);
		exchange(&rig, qp);
		CHECK(!peer || (waitpid(child, &status, 0) == child && status == 0));
	}
	CHECK(peer ? write(down[1], "", 1) == 1 : read(down[0], &number, 1) == 1);
	CHECK(!peer || (waitpid(peer, &status, 0) == peer && status == 0));
}

static void *wait_for_completion(void *channel)
{
	struct ibv_cq *cq;
	void *context;
	return (void *)(intptr_t)(ibv_get_cq_event(channel, &cq, &context) ? errno : 0);
}

static void *wait_for_event(void *context)
{
	ibv_get_async_event(context, &(struct ibv_async_event){});
	return NULL;
}

static void *poll_for_ever(void *cq)
{
	for (;;) {
		ibv_poll_cq(cq, 1, &(struct ibv_wc){});
		pthread_testcancel();
	}
	return NULL;
}

static void cancel(void *(*work)(void *), void *argument)
{
	pthread_t thread;
	void *result;
	CHECK(!pthread_create(&thread, NULL, work, argument));
	usleep(20000);
	CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result));
	CHECK(result == PTHREAD_CANCELED);
}

void check_cancellation(void)
{
	struct rig rig = open_rig();
	struct ibv_comp_channel *channel = ibv_create_comp_channel(rig.context);
	cancel(wait_for_completion, channel);
	cancel(wait_for_event, rig.context);
	cancel(poll_for_ever, rig.cq);
	CHECK(!ibv_destroy_comp_channel(channel));
	close_rig(&rig);
}

static void ignore(int number)
{
	(void)number;
}

/* A wait ends as read() would: with EINTR, unless the handler asks for a restart. */
void check_signals(void)
{
	struct rig rig = open_rig();
	struct ibv_comp_channel *channel = ibv_create_comp_channel(rig.context);
	CHECK(rig.cq = ibv_create_cq(rig.context, DEPTH, NULL, channel, 0));
	struct ibv_qp *qp = make_qp(&rig, qp_defaults(&rig, IBV_QPT_RC));
	connect_to(&rig, qp, qp->qp_num);

	/* Only the handler that runs counts. */
	CHECK(!sigaction(SIGUSR2, &(struct sigaction){ .sa_handler = ignore }, NULL));
	for (int restart = 0; restart < 2; restart++) {
		struct sigaction action = { .sa_handler = ignore, .sa_flags = restart ? SA_RESTART : 0 };
		pthread_t thread;
		void *result;
		CHECK(!sigaction(SIGUSR1, &action, NULL) && !ibv_req_notify_cq(rig.cq, 0));
		CHECK(!pthread_create(&thread, NULL, wait_for_completion, channel));
		int signals = 0, ended;
		while (!(ended = !pthread_tryjoin_np(thread, &result)) && (!restart || signals++ < 10)) {
			pthread_kill(thread, SIGUSR1);
			usleep(5000);
		}
		CHECK(ended == !restart);
		if (restart) {
			exchange(&rig, qp);
			CHECK(!pthread_join(thread, &result));
		}
		CHECK((intptr_t)result == (restart ? 0 : EINTR));
	}
}
