/* A sender is held up between its message and the system call that wakes the receiver. */
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <stddef.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "pair.h"

enum { RUNNING, HELD, RELEASED };

static _Atomic int calls;

/* Of the event descriptors that the sender writes to, only the receiver's channel blocks. */
static void *hold_the_first_ring(void *unused)
{
	while (!calls)
		usleep(100);
	for (;;) {
		struct seccomp_notif call = { 0 };
		MUST(!ioctl(calls, SECCOMP_IOCTL_NOTIF_RECV, &call));
		if (board->flag == RUNNING && !(fcntl(call.data.args[0], F_GETFL) & O_NONBLOCK))
			for (board->flag = HELD; board->flag == HELD;)
				usleep(100);
		struct seccomp_notif_resp answer = { .id = call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE };
		MUST(!ioctl(calls, SECCOMP_IOCTL_NOTIF_SEND, &answer));
	}
	return unused;
}

static void send_until_held(struct rdma_cm_id *id, struct ibv_mr *mr)
{
	pthread_t holder;
	struct sock_filter writes_of_a_word[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_write, 0, 3),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
		BPF_JUMP(BPF_JMP | BPF_JEQ, 8, 0, 1),
		BPF_STMT(BPF_RET, SECCOMP_RET_USER_NOTIF),
		BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
	};
	MUST(!pthread_create(&holder, NULL, hold_the_first_ring, NULL) && !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	calls = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &(struct sock_fprog){ 6, writes_of_a_word });
	MUST(calls > 0);
	for (;; succeeds()) {
		post_receive(id, mr);
		post(id, IBV_WR_SEND, mr, 0, 0, 8, 0);
		if (board->flag == RELEASED)
			return;
	}
}

/* Meanwhile the receiver takes the event, or `destroys` its channel. Nothing may be readable afterwards. */
void case_late_ring(long destroys)
{
	struct rdma_cm_id *id = connection();
	struct ibv_mr *mr = region(8);
	struct epoll_event event = { .events = EPOLLIN };
	int set = epoll_create1(0);
	MUST(!epoll_ctl(set, EPOLL_CTL_ADD, channel->fd, &event));
	post_receive(id, mr);
	MUST(!serves || !ibv_req_notify_cq(cq, 0));
	meet();
	if (!serves)
		send_until_held(id, mr);
	while (serves && board->flag != RELEASED) {
		struct ibv_cq *fired;
		void *context;
		if (destroys && board->flag == HELD) {
			rdma_destroy_qp(id);
			MUST(!ibv_destroy_cq(cq) && !ibv_destroy_comp_channel(channel));
			board->flag = RELEASED;
		} else if (epoll_wait(set, &event, 1, 10) == 1) {
			MUST(!ibv_get_cq_event(channel, &fired, &context));
			ibv_ack_cq_events(fired, 1);
			succeeds();
			post_receive(id, mr);
			MUST(!ibv_req_notify_cq(cq, 0));
			if (board->flag == RUNNING)
				post(id, IBV_WR_SEND, mr, 0, 0, 8, 0);
			else if (!destroys)
				board->flag = RELEASED;
		}
	}
	meet();
	MUST(!serves || epoll_wait(set, &event, 1, 0) == 0);
	meet();
}
