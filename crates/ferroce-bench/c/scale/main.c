/* How costs grow with connections, processes and threads.
 *
 *   scale ADDRESS WORK COUNT
 *
 * Prints a "name value" line for each figure; the table at the end gives the kinds of work.
 */
#include <dirent.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "node.h"

/* One destination port cannot take more connections than there are ephemeral ports. */
enum { PORTS = 16, IN_FLIGHT = 64, TRIPS = 200000, MESH_ROUNDS = 10, WRITE_BATCH = 16 };

static struct { pthread_barrier_t barrier; _Atomic long total; } *shared;
static struct node node;
static int count;

static double seconds(clockid_t clock)
{
	struct timespec time;
	MUST(!clock_gettime(clock, &time));
	return time.tv_sec + time.tv_nsec * 1e-9;
}

static double now(void) { return seconds(CLOCK_MONOTONIC); }
static void meet(void) { pthread_barrier_wait(&shared->barrier); }

static void share_barrier(int parties)
{
	pthread_barrierattr_t attributes;
	shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pthread_barrierattr_init(&attributes);
	pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
	MUST(!pthread_barrier_init(&shared->barrier, &attributes, parties));
}

static pid_t spawn(void *(*work)(void *), long argument)
{
	pid_t child = fork();
	MUST(child >= 0);
	if (child)
		return child;
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	work((void *)argument);
	exit(0);
}

static void reap_all(void)
{
	for (int status; wait(&status) > 0;)
		MUST(status == 0);
}

static long resident_kib(pid_t process)
{
	char path[64];
	long pages;
	sprintf(path, "/proc/%d/statm", process);
	FILE *file = fopen(path, "r");
	MUST(file && fscanf(file, "%*d %ld", &pages) == 1);
	fclose(file);
	return pages * (getpagesize() / 1024);
}

static long descriptors(pid_t process)
{
	char path[64];
	long open = 0;
	sprintf(path, "/proc/%d/fd", process);
	DIR *directory = opendir(path);
	MUST(directory);
	for (struct dirent *entry; (entry = readdir(directory));)
		open += entry->d_name[0] != '.';
	closedir(directory);
	return open;
}

static void open_server(uint32_t depth)
{
	start_node(&node, depth, 1);
	for (int i = 0; i < PORTS; i++)
		listen_on(&node, FIRST_PORT + i);
	meet();
}

static void *serve(void *depth)
{
	open_server((long)depth);
	for (;;)
		handle_event(&node);
	return NULL;
}

/* Returns once `progress`, a counter of the node, has grown by `more`. */
static void connect_more(int more, const int *progress)
{
	for (int first = *progress, dialled = 0; *progress - first < more; handle_event(&node))
		while (dialled < more && dialled - (*progress - first) < IN_FLIGHT)
			dial(&node, FIRST_PORT + dialled++ % PORTS);
}

/* The first connection also opens the link, so it is made here and not measured. */
static pid_t start_pair(void *(*server)(void *), uint32_t depth)
{
	share_barrier(2);
	pid_t child = spawn(server, depth);
	start_node(&node, depth, 1);
	meet();
	connect_more(1, &node.established);
	return child;
}

/* Each figure of a pair is that of the end where it is larger. */
static void hold(void)
{
	pid_t server = start_pair(serve, 1), client = getpid();
	long server_kib = resident_kib(server), client_kib = resident_kib(client);
	double start = now();
	connect_more(count, &node.established);
	printf("each_us %f\n", (now() - start) / count * 1e6);
	printf("each_kib %f\n", MAX(resident_kib(server) - server_kib, resident_kib(client) - client_kib) / (double)count);
	printf("descriptors %ld\n", MAX(descriptors(server), descriptors(client)));
}

/* The pause lets the last connections leave timewait. */
static void cycle(int cycles)
{
	connect_more(cycles, &node.ended);
	usleep(700 * 1000);
}

static void churn(void)
{
	pid_t server = start_pair(serve, 1), client = getpid();
	node.hangs_up = true;
	cycle(count / 2);
	long server_kib = resident_kib(server), client_kib = resident_kib(client);
	long server_open = descriptors(server), client_open = descriptors(client);
	cycle(count);
	printf("growth_kib %ld\n", MAX(resident_kib(server) - server_kib, resident_kib(client) - client_kib));
	printf("growth_descriptors %ld\n", MAX(descriptors(server) - server_open, descriptors(client) - client_open));
}

static void idle(void)
{
	pid_t server = start_pair(serve, 16);
	clockid_t server_clock;
	MUST(!clock_getcpuclockid(server, &server_clock));
	usleep(500 * 1000);
	double before = seconds(server_clock);
	sleep(count);
	printf("cpu_us_per_s %f\n", (seconds(server_clock) - before) / count * 1e6);
	printf("resident_mib %f\n", resident_kib(server) / 1024.0);
}

static double ping_pong(bool serves)
{
	struct rdma_cm_id *id = node.ids[0];
	post_receive(&node, id);
	meet();
	double start = now();
	for (int i = 0; i < TRIPS; i++) {
		if (!serves)
			post_send(&node, id, IBV_WR_SEND, 8, true);
		while (poll_one(&node) != IBV_WC_RECV)
			;
		post_receive(&node, id);
		if (serves)
			post_send(&node, id, IBV_WR_SEND, 8, true);
	}
	double elapsed = now() - start;
	meet();
	return elapsed;
}

static void *echo(void *depth)
{
	open_server((long)depth);
	while (node.established <= count)
		handle_event(&node);
	ping_pong(true);
	return NULL;
}

static void latency(void)
{
	start_pair(echo, 16);
	connect_more(count, &node.established);
	printf("one_way_us %f\n", ping_pong(false) / TRIPS / 2 * 1e6);
}

static void *mesh_member(void *argument)
{
	int me = (long)argument, others = count - 1;
	start_node(&node, MESH_ROUNDS, others);
	listen_on(&node, FIRST_PORT + me);
	meet();
	for (int other = 0; other < me; other++)
		dial(&node, FIRST_PORT + other);
	while (node.established < others)
		handle_event(&node);
	for (int i = 0; i < others * MESH_ROUNDS; i++)
		post_receive(&node, node.ids[i % others]);
	meet();
	for (int i = 0; i < others * MESH_ROUNDS; i++)
		post_send(&node, node.ids[i % others], IBV_WR_SEND, BUFFER / 2, true);
	for (int done = 0; done < 2 * others * MESH_ROUNDS; done++)
		while (poll_one(&node) < 0)
			usleep(1000);
	meet();
	return NULL;
}

static void mesh(void)
{
	struct rusage children;
	share_barrier(count);
	for (int i = 0; i < count; i++)
		spawn(mesh_member, i);
	reap_all();
	getrusage(RUSAGE_CHILDREN, &children);
	printf("peak_mib %f\n", children.ru_maxrss / 1024.0);
}

/* Writes for a second between two QPs that nothing else touches. */
static void *writer(void *index)
{
	struct node own;
	long written = 0;
	start_node(&own, WRITE_BATCH, 1);
	listen_on(&own, FIRST_PORT + (long)index);
	dial(&own, FIRST_PORT + (long)index);
	while (own.established < 2)
		handle_event(&own);
	meet();
	for (double end = now() + 1; now() < end; written += WRITE_BATCH) {
		for (int i = 1; i <= WRITE_BATCH; i++)
			post_send(&own, own.ids[0], IBV_WR_RDMA_WRITE, 8, i == WRITE_BATCH);
		while (poll_one(&own) < 0)
			;
	}
	shared->total += written;
	return NULL;
}

static void threads(void)
{
	pthread_t writers[count];
	share_barrier(count);
	for (long i = 0; i < count; i++)
		MUST(!pthread_create(&writers[i], NULL, writer, (void *)i));
	for (int i = 0; i < count; i++)
		pthread_join(writers[i], NULL);
	printf("millions %f\n", shared->total / 1e6);
}

static void processes(void)
{
	share_barrier(count);
	for (int i = 0; i < count; i++)
		spawn(writer, i);
	reap_all();
	printf("millions %f\n", shared->total / 1e6);
}

/* Callgrind counts only what runs inside it. */
static __attribute__((noinline)) void counted(struct ibv_mr **regions, int region_count)
{
	for (int i = 0; i < count; i++) {
		struct ibv_wc done[2];
		node.region = regions[i % region_count];
		post_receive(&node, node.ids[1]);
		post_send(&node, node.ids[0], IBV_WR_SEND, 8, true);
		/* Valgrind runs one thread at a time, and the progress thread may have the work. */
		for (int found = 0; (found += ibv_poll_cq(node.cq, 2 - found, done + found)) < 2;)
			sched_yield();
		MUST(done[0].status == IBV_WC_SUCCESS && done[1].status == IBV_WC_SUCCESS);
	}
}

/* COUNT 8-byte SENDs between two QPs of this process, each with its receive and both completions. */
static void exchange(int region_count)
{
	struct ibv_mr *regions[region_count];
	start_node(&node, 16, 2);
	listen_on(&node, FIRST_PORT);
	dial(&node, FIRST_PORT);
	while (node.established < 2)
		handle_event(&node);
	for (int i = 0; i < region_count; i++)
		MUST(regions[i] = ibv_reg_mr(node.domain, calloc(1, BUFFER), BUFFER, IBV_ACCESS_LOCAL_WRITE));
	counted(regions, region_count);
}

static void send_1(void) { exchange(1); }
static void send_64(void) { exchange(64); }

static const struct { const char *name; void (*run)(void); } kinds[] = {
	{ "hold", hold },           /* COUNT simultaneous connections */
	{ "churn", churn },         /* COUNT connect and disconnect cycles, after half as many to warm up */
	{ "idle", idle },           /* a connected process left alone for COUNT seconds */
	{ "latency", latency },     /* one busy connection among COUNT idle ones */
	{ "mesh", mesh },           /* COUNT processes, all to all */
	{ "threads", threads },     /* COUNT writers in one process */
	{ "processes", processes }, /* the same writers, a process each */
	{ "send-1", send_1 },       /* COUNT messages from one region, for counting instructions */
	{ "send-64", send_64 },     /* the same from 64 regions in turn */
};

int main(int argument_count, char **arguments)
{
	for (size_t i = 0; argument_count == 4 && i < sizeof kinds / sizeof *kinds; i++) {
		if (strcmp(arguments[2], kinds[i].name))
			continue;
		address = arguments[1];
		count = atoi(arguments[3]);
		kinds[i].run();
		return 0;
	}
	fprintf(stderr, "usage: scale ADDRESS hold|churn|idle|latency|mesh|threads|processes|send-1|send-64 COUNT\n");
	return 2;
}
