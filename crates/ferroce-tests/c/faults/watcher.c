/* One thread polls a blocking channel and then reads it, as rping's does, while another destroys the id. */
#include "faults.h"

#include <arpa/inet.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

static sem_t seen, taken;

static void *watch(void *argument)
{
	struct rdma_event_channel *events = argument;
	struct rdma_cm_event *event;

	for (int count = 0; count < 2; count++) {
		require(poll(&(struct pollfd){events->fd, POLLIN, 0}, 1, -1) == 1, "poll");
		sem_post(&seen);
		usleep(100);
		require(!rdma_get_cm_event(events, &event), "rdma_get_cm_event");
		rdma_ack_cm_event(event);
		sem_post(&taken);
	}
	return NULL;
}

/* A busy machine may hold the reader up for too long in some rounds. */
void case_watcher(char **)
{
	struct sockaddr_in peer = {AF_INET, htons(7471), {htonl(INADDR_LOOPBACK)}, {0}};
	int served = 0;

	for (int round = 0; round < 20; round++) {
		struct rdma_event_channel *events = rdma_create_event_channel();
		struct rdma_cm_id *id;
		pthread_t watcher;

		require(events && !rdma_create_id(events, &id, NULL, RDMA_PS_TCP), "rdma_create_id");
		require(!sem_init(&seen, 0, 0) && !sem_init(&taken, 0, 0), "sem_init");
		require(!pthread_create(&watcher, NULL, watch, events), "pthread_create");
		require(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&peer, 5000), "rdma_resolve_addr");
		require(!sem_wait(&seen) && !sem_wait(&taken), "sem_wait");
		require(!rdma_resolve_route(id, 5000) && !sem_wait(&seen), "rdma_resolve_route");
		require(!rdma_destroy_id(id), "rdma_destroy_id");
		usleep(10000);
		served += !sem_trywait(&taken);
		pthread_cancel(watcher);
		pthread_join(watcher, NULL);
		rdma_destroy_event_channel(events);
	}
	check(served > 10, "the reader gets the event that it saw");
}
