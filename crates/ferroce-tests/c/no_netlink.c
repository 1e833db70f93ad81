/*
 * no_netlink socket|groups COMMAND...: runs a command that cannot make a netlink socket, as under
 * systemd's RestrictAddressFamilies, or that cannot subscribe with one, as under gVisor.
 */
#include <errno.h>
#include <linux/filter.h>
#include <linux/netlink.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static int deny(unsigned call, unsigned argument, unsigned value, unsigned error)
{
	struct sock_filter steps[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 3),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args) + 8 * argument),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog filter = {sizeof(steps) / sizeof(steps[0]), steps};

	return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
	       prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter);
}

int main(int, char **argv)
{
	/* No other address that is bound has the size of netlink's. */
	int failed = strcmp(argv[1], "socket") ? deny(SYS_bind, 2, sizeof(struct sockaddr_nl), EPERM)
					       : deny(SYS_socket, 0, AF_NETLINK, EAFNOSUPPORT);

	if (!failed)
		execvp(argv[2], argv + 2);
	perror("no_netlink");
	return 1;
}
