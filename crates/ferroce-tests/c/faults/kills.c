/* Peers that are stopped and killed at random moments, beside a connection that must not notice. */
#include "faults.h"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SURVIVOR_PORT = 7471, VICTIM_PORT, BYSTANDER_PORT };

struct victim {
	const char *namespace, *survivor;
	bool listens;
	int ready[2], released[2];
};

static atomic_uint bystander_rounds;

static void run_victim(void *argument)
{
	struct victim *victim = argument;
	struct end end;
	char byte;

	if (victim->namespace)
		require(!setns(open(victim->namespace, O_RDONLY), CLONE_NEWNET), "setns");

	/* Every victim takes the port that the last one died with. */
	struct rdma_cm_id *listener = listen_on(VICTIM_PORT);

	tell(victim->ready[1]);
	if (victim->listens)
		accept_end(&end, listener);
	else
		connect_end(&end, victim->survivor, SURVIVOR_PORT);
	for (int round = 0, forking = random() % 8;; round++) {
		start_exchange(&end);
		/* A child that outlives it must keep neither its port nor its connection alive. */
		if (round == forking && fork() == 0) {
			close(victim->released[1]);
			_exit(read(victim->released[0], &byte, 1));
		}
		check(finish_exchange(&end), "a victim's exchanges succeed while it lives");
	}
}

static void run_bystander_peer(void *ready)
{
	struct rdma_cm_id *listener = listen_on(BYSTANDER_PORT);
	struct end end;

	tell(*(int *)ready);
	accept_end(&end, listener);
	serve(&end, -1);
}

static void *run_bystander(void *end)
{
	for (;; usleep(1000)) {
		check(exchange(end), "the bystander's connection lasts");
		bystander_rounds++;
	}
	return NULL;
}

/* A stopped peer keeps its connection, and holds up no other. */
static void stop_for_a_while(pid_t child, struct end *end)
{
	kill(child, SIGSTOP);
	check(WIFSTOPPED(await_child(child)), "the victim stops");
	start_exchange(end);
	for (unsigned until = bystander_rounds + 2; bystander_rounds < until;)
		usleep(500);
	kill(child, SIGCONT);
	check(finish_exchange(end), "a stopped peer keeps its connection");
}

void case_kills(char **arguments)
{
	const char *namespace = arguments[1], *theirs = namespace ? arguments[3] : "127.0.0.1";
	struct victim victim = {namespace, namespace ? arguments[2] : "127.0.0.1", false, {}, {}};
	struct rdma_cm_id *listener = listen_on(SURVIVOR_PORT);
	static struct end bystander;
	int kills = atoi(arguments[0]);
	double slowest = 0;
	pthread_t thread;

	require(!pipe(victim.ready) && !pipe(victim.released), "pipe");
	start_child(run_bystander_peer, &victim.ready[1]);
	hear(victim.ready[0]);
	connect_end(&bystander, "127.0.0.1", BYSTANDER_PORT);
	pthread_create(&thread, NULL, run_bystander, &bystander);
	for (int number = 0; number < kills; number++) {
		struct end end;

		victim.listens = number % 2;

		pid_t child = start_child(run_victim, &victim);

		hear(victim.ready[0]);
		if (victim.listens)
			connect_end(&end, theirs, VICTIM_PORT);
		else
			accept_end(&end, listener);
		for (int round = random() % 12; round > 0; round--)
			check(exchange(&end), "exchanges succeed before the kill");
		if (random() % 4 == 0)
			stop_for_a_while(child, &end);
		start_exchange(&end);
		usleep(random() % 300);

		double killed_at = milliseconds();

		kill(child, SIGKILL);
		while (finish_exchange(&end))
			start_exchange(&end);
		expect_event(&end, RDMA_CM_EVENT_DISCONNECTED);

		double took = milliseconds() - killed_at;

		slowest = took > slowest ? took : slowest;
		check(WIFSIGNALED(await_child(child)), "the victim lived until it was killed");
		close_end(&end);
		if (number % 16 == 15) {
			close(victim.released[0]);
			close(victim.released[1]);
			require(!pipe(victim.released), "pipe");
		}
	}
	printf("%d kills; the slowest DISCONNECTED took %.0f ms\n", kills, slowest);
	/* The bystander's thread is still at work. */
	_exit(0);
}
