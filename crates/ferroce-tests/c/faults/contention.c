/* Races between threads, and between completions and sleep. */
#include "faults.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#define THREADS 8
#define PORT 7471

static double deadline;
static atomic_uint connections;

static void *run_server(void *listener)
{
	for (struct end end;; close_end(&end)) {
		accept_end(&end, listener);
		while (exchange(&end))
			;
		expect_event(&end, RDMA_CM_EVENT_DISCONNECTED);
	}
	return NULL;
}

static void run_servers(void *ready)
{
	pthread_t thread;

	for (int index = 0; index < THREADS; index++)
		pthread_create(&thread, NULL, run_server, listen_on(PORT + index));
	tell(*(int *)ready);
	pthread_join(thread, NULL);
}

static void *run_client(void *index)
{
	struct end end;

	do {
		connect_end(&end, "127.0.0.1", PORT + (intptr_t)index);
		for (int round = random() % 8; round > 0; round--)
			check(exchange(&end), "every exchange succeeds");
		/* It is destroyed with requests in flight both ways. */
		start_exchange(&end);
		close_end(&end);
		connections++;
	} while (milliseconds() < deadline);
	return NULL;
}

void case_threads(char **arguments)
{
	pthread_t threads[THREADS];
	int ready[2];

	require(!pipe(ready), "pipe");

	pid_t servers = start_child(run_servers, &ready[1]);

	hear(ready[0]);
	deadline = milliseconds() + 1000 * atoi(arguments[0]);
	for (intptr_t index = 0; index < THREADS; index++)
		pthread_create(&threads[index], NULL, run_client, (void *)index);
	for (int index = 0; index < THREADS; index++)
		pthread_join(threads[index], NULL);
	kill(servers, SIGKILL);
	check(await_child(servers) == SIGKILL, "the servers were still well");
	printf("%u connections\n", connections);
}

/*
 * Answers each message, until `wanted` completions are counted. It sleeps whenever it has drained
 * the channel and the queue, and nothing but the messages' own events can wake it.
 */
static void echo(struct end *end, long wanted)
{
	struct epoll_event event = {.events = EPOLLIN | EPOLLET};
	int epoll = epoll_create1(0);
	struct ibv_wc completion;
	struct ibv_cq *cq;
	long count = 0, wake_ups = 0;
	void *context;

	fcntl(end->channel->fd, F_SETFL, O_NONBLOCK);
	require(!epoll_ctl(epoll, EPOLL_CTL_ADD, end->channel->fd, &event), "epoll_ctl");
	for (; count < wanted; wake_ups++) {
		check(epoll_wait(epoll, &event, 1, PATIENCE_MS) == 1, "a completion wakes its waiter");
		while (!ibv_get_cq_event(end->channel, &cq, &context))
			ibv_ack_cq_events(cq, 1);
		require(errno == EAGAIN, "ibv_get_cq_event");
		require(!(errno = ibv_req_notify_cq(end->cq, 0)), "ibv_req_notify_cq");
		for (; count < wanted && ibv_poll_cq(end->cq, 1, &completion) == 1; count++) {
			check(completion.status == IBV_WC_SUCCESS, "every request succeeds");
			if (completion.opcode == IBV_WC_RECV) {
				post_receive(end, completion.wr_id);
				post_empty_send(end);
			}
		}
	}
	printf("%ld completions, %ld wake-ups\n", count, wake_ups);
}

static void run_echo(void *ready)
{
	struct rdma_cm_id *listener = listen_on(PORT);
	struct end end;

	tell(*(int *)ready);
	accept_end(&end, listener);
	echo(&end, INT64_MAX);
}

void case_epoll(char **arguments)
{
	struct end end;
	int ready[2];

	require(!pipe(ready), "pipe");

	pid_t peer = start_child(run_echo, &ready[1]);

	hear(ready[0]);
	connect_end(&end, "127.0.0.1", PORT);
	/* So few are under way that one lost wake-up stops them all. */
	for (int message = 0; message < 3; message++)
		post_empty_send(&end);
	echo(&end, atol(arguments[0]));
	kill(peer, SIGKILL);
}
