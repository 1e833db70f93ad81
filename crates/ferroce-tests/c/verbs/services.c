/* What services do to their own processes. */
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "rig.h"

static struct ibv_qp *looped(struct rig *rig)
{
	struct ibv_qp *qp = make_qp(rig, qp_defaults(rig, IBV_QPT_RC));
	connect_to(rig, qp, qp->qp_num);
	return qp;
}

static void exchange(struct rig *rig, struct ibv_qp *qp)
{
	CHECK(!post_receive(qp, piece(rig, 64, 8)) && !post_send(qp, piece(rig, 128, 8)));
	expect_successes(rig->cq, 2);
}

static void use_and_let_go(void)
{
	struct rig rig = open_rig();
	struct ibv_qp *qp = looped(&rig);
	exchange(&rig, qp);
	CHECK(!ibv_destroy_qp(qp));
	close_rig(&rig);
}

static void in_child(void (*work)(void *), void *argument)
{
	int status;
	pid_t child = fork();
	if (!child) {
		alarm(50);
		work(argument);
		exit(0);
	}
	CHECK(waitpid(child, &status, 0) == child && status == 0);
}

void check_closing_everything(void)
{
	enum { FILES = 400 };
	for (int way = 0; way < 4; way++) {
		use_and_let_go();
		for (int number = 3; way == 0 && number < 1024; number++)
			close(number);
		CHECK(way != 1 || !close_range(3, ~0u, 0));
		CHECK(way != 2 || !syscall(SYS_close_range, 3, ~0u, 0));
		if (way == 3)
			closefrom(3);
		int files[FILES];
		for (int i = 0; i < FILES; i++)
			CHECK((files[i] = memfd_create("log", 0)) >= 0 && (i > 100 || files[i] == 3 + i));
		use_and_let_go();
		for (int i = 0; i < FILES; i++)
			CHECK(lseek(files[i], 0, SEEK_END) == 0);
	}
}

static bool is_soft_roce(struct rig *rig)
{
	return !strncmp(ibv_get_device_name(rig->context->device), "rxe", 3);
}

static void use_inherited(void *inherited)
{
	struct rig rig = *(struct rig *)inherited;
	CHECK(!fcntl(rig.context->async_fd, F_SETFL, O_NONBLOCK));
	CHECK(!ibv_query_port(rig.context, 1, &(struct ibv_port_attr){ 0 }));
	CHECK(ibv_get_async_event(rig.context, &(struct ibv_async_event){ 0 }) && errno == EAGAIN);
	CHECK(rig.cq = ibv_create_cq(rig.context, 4 * DEPTH, NULL, NULL, 0));
	CHECK(rig.mr = ibv_reg_mr(rig.pd, rig.buffer, 4096, ALL_ACCESS));
	struct ibv_qp *qp = looped(&rig);
	/* Soft-RoCE's doorbell is a write(), which Linux refuses in a child. An adapter's is not. */
	if (!is_soft_roce(&rig))
		exchange(&rig, qp);
}

static void use_and_pass_on(void *inherited)
{
	use_inherited(inherited);
	in_child(use_inherited, inherited);
}

void check_daemonising(void)
{
	struct rig rig = open_rig();
	in_child(use_and_pass_on, &rig);
	exchange(&rig, looped(&rig));
}

static void ask_for_devices(void *parents)
{
	CHECK(rdma_get_devices(NULL)[0] == parents && ibv_alloc_pd(parents));
}

static atomic_int rounds;

static void *churn(void *shared)
{
	for (struct rig rig = *(struct rig *)shared;; rounds++) {
		CHECK(rig.cq = ibv_create_cq(rig.context, 4 * DEPTH, NULL, NULL, 0));
		CHECK(rig.mr = ibv_reg_mr(rig.pd, rig.buffer, 4096, ALL_ACCESS));
		struct ibv_qp *qp = looped(&rig);
		exchange(&rig, qp);
		CHECK(!ibv_destroy_qp(qp) && !ibv_dereg_mr(rig.mr) && !ibv_destroy_cq(rig.cq));
		struct rdma_cm_id *id;
		CHECK(!rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
		CHECK(!rdma_bind_addr(id, &(struct sockaddr){ .sa_family = AF_INET }) && !rdma_listen(id, 1));
		CHECK(!rdma_destroy_id(id));
	}
	return NULL;
}

static void start_churning(struct rig *rig)
{
	pthread_t thread;
	CHECK(!pthread_create(&thread, NULL, churn, rig) && !pthread_create(&thread, NULL, churn, rig));
	while (rounds < 2)
		usleep(1000);
}

/* The child holds no socket, timer or epoll set of ferroce's, which would keep its parent's names
 * alive. */
static void use_inherited_and_nothing_else(void *inherited)
{
	DIR *open = opendir("/proc/self/fd");
	for (struct dirent *entry; !is_soft_roce(inherited) && (entry = readdir(open));) {
		char file[200] = "";
		if (atoi(entry->d_name) > 2 && readlinkat(dirfd(open), entry->d_name, file, sizeof file - 1) > 0)
			CHECK(!strstr(file, "socket:") && !strstr(file, "timerfd") && !strstr(file, "eventpoll"));
	}
	use_inherited(inherited);
}

void check_forking_while_busy(void)
{
	static struct rig rig;
	rig = open_rig();
	in_child(ask_for_devices, rdma_get_devices(NULL)[0]);
	start_churning(&rig);
	for (int i = 0; i < 20; i++)
		in_child(use_inherited_and_nothing_else, &rig);
}

static void leave_while_busy(void *unused)
{
	static struct rig rig;
	rig = open_rig();
	start_churning(&rig);
	(void)unused;
}

void check_exiting_while_busy(void)
{
	for (int i = 0; i < 20; i++)
		in_child(leave_while_busy, NULL);
}

static bool has_worked;

static void *work_after(void *main_thread)
{
	CHECK(!pthread_join((pthread_t)main_thread, NULL));
	use_and_let_go();
	has_worked = true;
	return NULL;
}

static void insist_on_work(void) { CHECK(has_worked); }

static void leave_the_rest_to_a_thread(void *starts)
{
	pthread_t thread;
	if (starts)
		use_and_let_go();
	CHECK(!atexit(insist_on_work) && !pthread_create(&thread, NULL, work_after, (void *)pthread_self()));
	pthread_exit(NULL);
}

/* The process ends with the last of the program's threads, and no sooner. */
void check_main_thread_ends_first(void)
{
	in_child(leave_the_rest_to_a_thread, NULL);
	in_child(leave_the_rest_to_a_thread, "");
}

static struct ibv_qp *busy;
static struct ibv_cq *busy_queue;
static sigjmp_buf escape;
static volatile sig_atomic_t ticks;

static void meddle(int number)
{
	CHECK(!ibv_query_qp(busy, &(struct ibv_qp_attr){ 0 }, IBV_QP_STATE, &(struct ibv_qp_init_attr){ 0 }));
	signal(number, meddle);
	if (++ticks == 50) {
		CHECK(!ibv_modify_qp(busy, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
		exit(0);
	}
}

static void arm(long microseconds)
{
	CHECK(!setitimer(ITIMER_REAL, &(struct itimerval){ .it_value.tv_usec = microseconds }, NULL));
}

/* A one-shot handler that was there before the first call, and then an ordinary one, use the queue
 * pair that the interrupted code is using. */
void check_calls_from_a_handler(void)
{
	struct sigaction seen, one_shot = { .sa_handler = meddle, .sa_flags = SA_RESETHAND | SA_NODEFER };
	CHECK(!sigaction(SIGALRM, &one_shot, NULL));
	struct rig rig = open_rig();
	busy = looped(&rig);
	for (;;) {
		CHECK(!sigaction(SIGALRM, NULL, &seen) && seen.sa_handler == meddle && !(seen.sa_flags & SA_SIGINFO));
		CHECK(ticks % 2 || !sigaction(SIGALRM, &one_shot, NULL));
		int before = ticks;
		arm(500);
		while (ticks == before)
			exchange(&rig, busy);
	}
}

static struct rdma_cm_id *listener;

static void look_and_listen(int number)
{
	struct sockaddr anywhere = { .sa_family = AF_INET };
	CHECK(number && (!listener || !rdma_destroy_id(listener)));
	CHECK(!rdma_create_id(NULL, &listener, NULL, RDMA_PS_TCP) && !rdma_bind_addr(listener, &anywhere));
	CHECK(!access("/sys/class/infiniband", R_OK));
	ticks++;
}

/* More than Linux promises: what a handler calls does not use the allocator that it interrupted. */
void check_handler_inside_malloc(void)
{
	look_and_listen(SIGALRM);
	signal(SIGALRM, look_and_listen);
	for (void *volatile block = NULL; ticks < 100;) {
		int before = ticks;
		for (arm(300); ticks == before; free(block))
			block = malloc(5000);
	}
}

/* The first send sets a link up, which has cancellation points of its own. */
static void *work_while_cancelled(void *shared)
{
	struct rig *rig = shared;
	CHECK(!pthread_cancel(pthread_self()));
	struct ibv_qp *qp = looped(rig);
	CHECK(!post_receive(qp, piece(rig, 64, 8)) && !post_send(qp, piece(rig, 128, 8)));
	while (rounds < 2)
		rounds += ibv_poll_cq(rig->cq, 1, &(struct ibv_wc){ 0 });
	pthread_testcancel();
	return NULL;
}

void check_pending_cancellation(void)
{
	struct rig rig = open_rig();
	pthread_t thread;
	void *result;
	CHECK(!pthread_create(&thread, NULL, work_while_cancelled, &rig) && !pthread_join(thread, &result));
	CHECK(result == PTHREAD_CANCELED && rounds == 2);
}

static void jump(int number)
{
	siglongjmp(escape, number);
}

/* A destructor that waits for an acknowledgement can still be interrupted. */
void check_signal_in_a_destructor(void)
{
	struct rig rig = open_rig();
	struct ibv_comp_channel *channel = ibv_create_comp_channel(rig.context);
	CHECK(rig.cq = ibv_create_cq(rig.context, DEPTH, NULL, channel, 0));
	struct ibv_qp *qp = looped(&rig);
	CHECK(!ibv_req_notify_cq(rig.cq, 0));
	exchange(&rig, qp);
	CHECK(!ibv_get_cq_event(channel, &busy_queue, &(void *){ NULL }) && !ibv_destroy_qp(qp));
	CHECK(signal(SIGALRM, jump) == SIG_DFL && signal(SIGALRM, jump) == jump);
	if (sigsetjmp(escape, 1))
		return;
	arm(50000);
	ibv_destroy_cq(busy_queue);
	CHECK(!"it waits");
}

void check_edges(void)
{
	enum { EVENTS = 5 };
	struct rig rig = open_rig();
	struct ibv_comp_channel *channel = ibv_create_comp_channel(rig.context);
	struct epoll_event watch = { .events = EPOLLIN | EPOLLET };
	int set = epoll_create1(0);
	CHECK(rig.cq = ibv_create_cq(rig.context, DEPTH, NULL, channel, 0));
	CHECK(!epoll_ctl(set, EPOLL_CTL_ADD, channel->fd, &watch) && !fcntl(channel->fd, F_SETFL, O_NONBLOCK));
	struct ibv_qp *qp = looped(&rig);
	for (int i = 0; i < EVENTS; i++) {
		CHECK(!ibv_req_notify_cq(rig.cq, 0));
		exchange(&rig, qp);
		CHECK(epoll_wait(set, &watch, 1, 30000) == 1);
	}
	for (int i = 0; i <= EVENTS; i++) {
		CHECK(poll(&(struct pollfd){ channel->fd, POLLIN, 0 }, 1, 0) == (i < EVENTS));
		CHECK(!ibv_get_cq_event(channel, &busy_queue, &(void *){ NULL }) == (i < EVENTS));
	}
}

/* Memory hooks patch what dlsym gives them, and must thereby see the C library's own calls. */
void check_hookable_functions(void)
{
	static const char *const names[] = { "mmap", "munmap", "mremap", "madvise", "shmat", "shmdt", "brk", "sbrk" };
	void *libc = dlopen("libc.so.6", RTLD_NOW);
	CHECK(!dlopen("no such library", RTLD_NOW) && access("/no such file", R_OK) && dlerror());
	for (size_t i = 0; i < sizeof names / sizeof *names; i++)
		CHECK(dlsym(RTLD_DEFAULT, names[i]) == dlsym(libc, names[i]));
}
