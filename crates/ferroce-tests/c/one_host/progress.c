/* The order of messages and events, and what a link costs the process around it. */
#include <dirent.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>

#include "pair.h"

static void *poll_and_stay(void *polled)
{
	struct ibv_wc done;
	ibv_poll_cq(cq, 1, &done);
	sem_post(polled);
	for (;;)
		pause();
	return NULL;
}

/* Another thread polls first, so this one's messages do not take the lane that MADs take. */
static void leave_the_first_lane(void)
{
	static sem_t polled;
	struct ibv_wc done;
	pthread_t thread;
	MUST(!sem_init(&polled, 0, 0) && !pthread_create(&thread, NULL, poll_and_stay, &polled) && !sem_wait(&polled));
	MUST(ibv_poll_cq(cq, 1, &done) == 0);
}

/* The server receives the SENDs of a client that is stopped, and leaves, with its ring full. */
void case_acknowledgements(long exits)
{
	enum { COUNT = 1000 };
	leave_the_first_lane();
	struct rdma_cm_id *id = connection();
	struct ibv_mr *mr = region(4096);
	if (!serves)
		board->address = (uintptr_t)mr->addr, board->key = mr->rkey;
	for (int i = 0; serves && i < COUNT; i++)
		post_receive(id, mr);
	meet();
	if (serves) {
		while (!board->flag)
			usleep(100);
		stop_other();
		for (int i = 0; i < 1000; i++)
			post(id, IBV_WR_RDMA_WRITE, mr, 0, 0, 4096, 0);
		for (int i = 0; i < COUNT; i++)
			succeeds();
		MUST(exits || !rdma_disconnect(id));
		continue_other();
		if (exits)
			_exit(0);
		return meet();
	}
	stop_other();
	for (int i = 0; i < COUNT; i++)
		post(id, IBV_WR_SEND, mr, 0, 0, 8, SIGNALED);
	continue_other();
	board->flag = 1;
	expect(RDMA_CM_EVENT_DISCONNECTED);
	rdma_disconnect(id);
	for (int i = 0; i < COUNT; i++)
		succeeds();
	if (!exits)
		meet();
}

/* The client sends as soon as it is connected. The server must be, too, when the message comes. */
void case_ready_to_use(long rounds)
{
	leave_the_first_lane();
	struct ibv_mr *mr = region(8);
	while (rounds--) {
		struct rdma_cm_id *id = start_connection();
		if (serves)
			post_receive(id, mr);
		else
			post(id, IBV_WR_SEND, mr, 0, 0, 8, SIGNALED);
		succeeds();
		if (serves) {
			MUST(poll(&(struct pollfd){ events->fd, POLLIN, 0 }, 1, 0) == 1);
			expect(RDMA_CM_EVENT_ESTABLISHED);
		}
		close_connection(id);
	}
}

/* While the client streams WRITEs, only a few of them end during most of the server's own calls. */
void case_fairness(long length)
{
	enum { CALLS = 200, DEPTH = 64 };
	struct rdma_cm_id *id = connection();
	struct ibv_mr *mr = region(length + 8 * DEPTH);
	volatile long *count = (long *)((char *)mr->addr + length);
	offer(mr);
	for (long sent = 0; !serves && !board->flag; sent++) {
		if (sent >= DEPTH)
			succeeds();
		count[sent % DEPTH] = sent + 1;
		post(id, IBV_WR_RDMA_WRITE, mr, 0, 0, length, 0);
		post(id, IBV_WR_RDMA_WRITE, mr, length + sent % DEPTH * 8, length, 8, SIGNALED);
	}
	if (serves) {
		int starved = 0;
		for (int call = 0; call < CALLS; call++) {
			for (long seen = *count; *count == seen;)
				usleep(200);
			long before = *count;
			post_receive(id, mr);
			starved += *count - before > 4;
		}
		MUST(starved < CALLS / 2);
		board->flag = 1;
	}
	meet();
}

static int entries(const char *path)
{
	int count = 0;
	DIR *folder = opendir(path);
	while (readdir(folder))
		count++;
	closedir(folder);
	return count;
}

/* Each side is in a PID namespace of its own. A look-up of a listener is kept for a second. */
void case_pod(long rounds)
{
	close_connection(connection());
	int before = entries("/proc/self/fd") + entries("/proc/self/map_files");
	while (rounds--)
		close_connection(connection());
	usleep(1100 * 1000);
	close_connection(connection());
	for (int tries = 0; entries("/proc/self/fd") + entries("/proc/self/map_files") > before + 8; tries++, usleep(10000))
		MUST(tries < 2000);
	meet();
}

static long other_threads_switches(void)
{
	struct rusage all, own;
	MUST(!getrusage(RUSAGE_SELF, &all) && !getrusage(RUSAGE_THREAD, &own));
	return all.ru_nvcsw - own.ru_nvcsw;
}

static long milliseconds(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

/* Both sides sleep in poll. Each event has its completion, and the progress thread only ticks. */
void case_direct_wake(long requests)
{
	struct rdma_cm_id *id = connection();
	struct ibv_mr *mr = region(8);
	struct pollfd readable = { channel->fd, POLLIN, 0 };
	post_receive(id, mr);
	post_receive(id, mr);
	MUST(!ibv_req_notify_cq(cq, 0));
	meet();
	long switches = other_threads_switches(), start = milliseconds();
	for (long request = 0; request < requests; request++) {
		struct ibv_wc done;
		struct ibv_cq *fired;
		void *context;
		if (!serves)
			post(id, IBV_WR_SEND, mr, 0, 0, 8, 0);
		MUST(poll(&readable, 1, -1) == 1 && !ibv_get_cq_event(channel, &fired, &context));
		ibv_ack_cq_events(fired, 1);
		MUST(ibv_poll_cq(cq, 1, &done) == 1 && done.status == IBV_WC_SUCCESS);
		post_receive(id, mr);
		MUST(!ibv_req_notify_cq(cq, 0) && poll(&readable, 1, 0) == 0);
		if (serves)
			post(id, IBV_WR_SEND, mr, 0, 0, 8, 0);
	}
	MUST(other_threads_switches() - switches <= 100 + 2 * (milliseconds() - start));
	meet();
}
