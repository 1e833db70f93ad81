/* Two event loops on different hosts send each other messages in turn. */
#include "faults.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#define REQUESTS 200

static struct end end;
static struct epoll_event event = {.events = EPOLLIN};
static int set;

/* Sleeps until `count` completions have come. False if the connection ends first. */
static bool await(int count)
{
	while (count > 0) {
		struct ibv_cq *cq;
		struct ibv_wc done;
		void *context;

		check(epoll_wait(set, &event, 1, PATIENCE_MS) == 1, "an event comes");
		require(!ibv_get_cq_event(end.channel, &cq, &context), "ibv_get_cq_event");
		ibv_ack_cq_events(cq, 1);
		require(!(errno = ibv_req_notify_cq(cq, 0)), "ibv_req_notify_cq");
		while (ibv_poll_cq(cq, 1, &done) == 1) {
			if (done.status != IBV_WC_SUCCESS)
				return false;
			count--;
			if (done.opcode == IBV_WC_RECV)
				post_receive(&end, done.wr_id);
			if (done.opcode == IBV_WC_RECV && event.data.u32)
				post_empty_send(&end);
		}
	}
	return true;
}

static long other_threads_switches(void)
{
	struct rusage all, own;

	require(!getrusage(RUSAGE_SELF, &all) && !getrusage(RUSAGE_THREAD, &own), "getrusage");
	return all.ru_nvcsw - own.ru_nvcsw;
}

/* Returns how often the progress thread woke meanwhile. */
static long ask(int requests)
{
	long before = other_threads_switches();

	for (int request = 0; request < requests; request++) {
		post_empty_send(&end);
		check(await(2), "every request is answered");
	}
	return other_threads_switches() - before;
}

/* The last completions may have left an event behind. */
static int sleep_idly(int milliseconds)
{
	struct ibv_cq *cq;
	void *context;
	int ready;

	while ((ready = epoll_wait(set, &event, 1, milliseconds)) == 1) {
		require(!ibv_get_cq_event(end.channel, &cq, &context), "ibv_get_cq_event");
		require(!(errno = ibv_req_notify_cq(cq, 0)), "ibv_req_notify_cq");
	}
	return ready;
}

static void note(int) {}

static void *idle(void *)
{
	pause();
	return NULL;
}

void case_event_loop(char **arguments)
{
	bool serves = !strcmp(arguments[0], "listen");

	if (serves)
		accept_end(&end, listen_on(7471));
	else
		connect_end(&end, arguments[0], 7471);
	event.data.u32 = serves;
	set = epoll_create1(0);
	require(!epoll_ctl(set, EPOLL_CTL_ADD, end.channel->fd, &event), "epoll_ctl");
	while (serves)
		check(await(1), "every answer is sent");

	/* A busy machine spoils some rounds. */
	for (int rounds = 0; ask(REQUESTS) > REQUESTS / 2; rounds++)
		check(rounds < 500, "most packets pass the progress thread by");

	double start = milliseconds();

	check(sleep_idly(20) == 0 && milliseconds() - start >= 20, "a timeout passes whole");

	/* The kernel gives a signal to the main thread, and to the other only if that blocks it. */
	struct sigevent alarm = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGALRM};
	int missed = 0;
	pthread_t other;
	timer_t timer;

	require(!pthread_create(&other, NULL, idle, NULL) && !timer_create(CLOCK_MONOTONIC, &alarm, &timer), "a timer");
	for (int round = 0; round < 40; round++) {
		signal(SIGALRM, round % 2 ? note : SIG_IGN);
		ask(10);
		sleep_idly(0);
		timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 45000}, NULL);

		int ready = sleep_idly(5);

		check(ready == 0 || (round % 2 && errno == EINTR), "only a handler ends the wait");
		missed += round % 2 && ready == 0;
	}
	/* One that comes before the wait is missed on Linux too. */
	check(missed < 20, "signals end the wait");
}
