/* The last message of a conversation, when one side leaves at once. */
#include "faults.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#define PORT 7471
#define TURNS 200

static struct end end;
static bool listener_exits;
/* The listener's network namespace, if that is another. */
static const char *namespace;

/* Polls until a completion of this kind. */
static void poll_for(enum ibv_wc_opcode opcode)
{
	double deadline = milliseconds() + PATIENCE_MS;
	struct ibv_wc completion;

	do {
		while (!ibv_poll_cq(end.cq, 1, &completion))
			check(milliseconds() < deadline, "a completion comes");
		check(completion.status == IBV_WC_SUCCESS, "every request succeeds");
		if (completion.opcode == IBV_WC_RECV)
			post_receive(&end, completion.wr_id);
	} while (completion.opcode != opcode);
}

static void *answer(void *unused)
{
	for (int turn = 0; turn < TURNS; turn++) {
		poll_for(IBV_WC_RECV);
		post_empty_send(&end);
	}
	if (listener_exits)
		poll_for(IBV_WC_RECV);
	else
		rdma_disconnect(end.id);
	_exit(0);
	return unused;
}

static void run_listener(void *ready)
{
	if (namespace)
		require(!setns(open(namespace, O_RDONLY), CLONE_NEWNET), "setns");

	struct rdma_cm_id *listener = listen_on(PORT);
	struct ibv_wc completion;
	pthread_t thread;

	tell(*(int *)ready);
	accept_end(&end, listener);
	/* The thread is then the second to poll, and its messages do not travel with the disconnect. */
	ibv_poll_cq(end.cq, 0, &completion);
	tell(*(int *)ready);
	pthread_create(&thread, NULL, answer, NULL);
	pthread_join(thread, NULL);
}

void case_farewell(char **arguments)
{
	int ready[2];

	require(!pipe(ready), "pipe");
	listener_exits = arguments[0][0] == 'e';
	namespace = arguments[1];

	pid_t peer = start_child(run_listener, &ready[1]);

	hear(ready[0]);
	connect_end(&end, namespace ? arguments[2] : "127.0.0.1", PORT);
	hear(ready[0]);
	for (int turn = 1; turn < TURNS; turn++) {
		post_empty_send(&end);
		poll_for(IBV_WC_RECV);
	}
	post_empty_send(&end);
	if (listener_exits) {
		poll_for(IBV_WC_RECV);
		post_empty_send(&end);
		poll_for(IBV_WC_SEND);
	} else {
		expect_event(&end, RDMA_CM_EVENT_DISCONNECTED);
		rdma_disconnect(end.id);
		poll_for(IBV_WC_RECV);
	}
	check(await_child(peer) == 0, "the listener ends well");
}
