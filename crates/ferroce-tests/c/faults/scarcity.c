/* Too few descriptors, too little memory, and system calls that are forbidden. */
#include "faults.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define PORT 7471

struct allowance {
	int resource;
	rlim_t limit;
};

static int ready[2], starving[2];

static void serve_one(void *)
{
	struct rdma_cm_id *listener = listen_on(PORT);
	struct end end;

	tell(ready[1]);
	accept_end(&end, listener);
	while (exchange(&end))
		;
}

static void exchange_a_few(void)
{
	struct end end;

	connect_end(&end, "127.0.0.1", PORT);
	for (int round = 0; round < 4; round++)
		check(exchange(&end), "a connection that was made works");
}

static void connect_within(void *argument)
{
	struct allowance *allowance = argument;
	struct rlimit limit = {allowance->limit, allowance->limit};

	require(!setrlimit(allowance->resource, &limit), "setrlimit");
	exchange_a_few();
}

static rlim_t mapped_bytes(void)
{
	FILE *statistics = fopen("/proc/self/statm", "r");
	unsigned long pages = 0;

	require(statistics && fscanf(statistics, "%lu", &pages) == 1, "statm");
	fclose(statistics);
	return pages * getpagesize();
}

void case_scarce(char **arguments)
{
	bool memory = !strcmp(arguments[0], "memory");
	struct allowance allowance = {memory ? RLIMIT_AS : RLIMIT_NOFILE, memory ? mapped_bytes() : 4};
	int status, refusals = -1;

	require(!pipe(ready), "pipe");
	do {
		pid_t server = start_child(serve_one, NULL);

		hear(ready[0]);
		allowance.limit += memory ? 256 * 1024 : 1;
		status = await_child(start_child(connect_within, &allowance));
		check(WIFEXITED(status) && WEXITSTATUS(status) != 1, "it works, or a call is refused");
		check(++refusals < 1000, "it works in the end");
		kill(server, SIGKILL);
		await_child(server);
	} while (status);
	printf("%d refusals\n", refusals);
}

static void connect_to_starving(void *)
{
	hear(starving[0]);
	exchange_a_few();
}

void case_starved(char **)
{
	struct rlimit limit = {64, 64};
	int spare[64], count = 0;
	struct end end;

	require(!pipe(starving) && !setrlimit(RLIMIT_NOFILE, &limit), "setting up");

	pid_t client = start_child(connect_to_starving, NULL);
	struct rdma_cm_id *listener = listen_on(PORT);

	while ((spare[count] = dup(0)) >= 0)
		count++;
	tell(starving[1]);
	/* The client calls meanwhile, as the log shows. */
	while (access("fed", F_OK))
		usleep(5000);
	while (count > 0)
		close(spare[--count]);
	accept_end(&end, listener);
	while (exchange(&end))
		;
	check(await_child(client) == 0, "the client was served");
}

void case_deny(char **arguments)
{
	bool ipv6 = !strcmp(arguments[0], "ipv6");
	struct sock_filter steps[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ, ipv6 ? SYS_socket : SYS_process_vm_readv, 0, 3),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args)),
		BPF_JUMP(BPF_JMP | BPF_JEQ, AF_INET6, 0, ipv6),
		BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | (ipv6 ? EAFNOSUPPORT : EPERM)),
		BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog program = {sizeof(steps) / sizeof(steps[0]), steps};

	require(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) &&
		!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), "prctl");
	require(!execv(arguments[1], arguments + 1), "execv");
}
