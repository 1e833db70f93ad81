/*
 * Runs a program under a seccomp filter, as systemd does.
 *
 *   filtered RULE PROGRAM [ARGUMENT...]
 *
 * RULE is the name of a call that fails with EPERM, or one of:
 *   netlink   RestrictAddressFamilies=AF_INET AF_INET6 AF_UNIX
 *   service   that, and SystemCallFilter=~@privileged @resources, whose calls kill the process
 */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define COUNT(list) (sizeof list / sizeof *list)
#define NAMED(call) { #call, SYS_##call }

static const struct {
	const char *name;
	unsigned number;
} deniable[] = { NAMED(memfd_create), NAMED(fstatfs), NAMED(msync), NAMED(process_vm_readv), NAMED(statx) };

/* Those of the two sets that a library might be tempted by, and some that @system-service lacks. */
static const unsigned fatal[] = {
	SYS_ioprio_set, SYS_mbind, SYS_migrate_pages, SYS_move_pages, SYS_sched_setaffinity,
	SYS_sched_setattr, SYS_sched_setparam, SYS_sched_setscheduler, SYS_set_mempolicy, SYS_setpriority,
	SYS_setrlimit, SYS_bpf, SYS_capset, SYS_chroot, SYS_fchown, SYS_fchownat, SYS_setuid,
	SYS_mincore, SYS_mount, SYS_perf_event_open, SYS_pidfd_getfd, SYS_ptrace,
};

static struct sock_filter code[128];
static unsigned short length;

static void add(unsigned short operation, unsigned value, unsigned char skip)
{
	code[length++] = (struct sock_filter){ operation, 0, skip, value };
}

static void answer(unsigned call, unsigned action)
{
	add(BPF_JMP | BPF_JEQ, call, 1);
	add(BPF_RET, action, 0);
}

int main(int count, char **words)
{
	if (count < 3)
		return 2;
	int is_service = strcmp(words[1], "service") == 0;

	add(BPF_LD | BPF_ABS, offsetof(struct seccomp_data, nr), 0);
	for (size_t index = 0; index < COUNT(deniable); index++)
		if (strcmp(words[1], deniable[index].name) == 0)
			answer(deniable[index].number, SECCOMP_RET_ERRNO | EPERM);
	for (size_t index = 0; is_service && index < COUNT(fatal); index++)
		answer(fatal[index], SECCOMP_RET_KILL_PROCESS);
	if (is_service || strcmp(words[1], "netlink") == 0) {
		add(BPF_JMP | BPF_JEQ, SYS_socket, 3);
		add(BPF_LD | BPF_ABS, offsetof(struct seccomp_data, args[0]), 0);
		answer(AF_NETLINK, SECCOMP_RET_ERRNO | EAFNOSUPPORT);
	}
	if (length == 1)
		return fprintf(stderr, "no rule %s\n", words[1]), 2;
	add(BPF_RET, SECCOMP_RET_ALLOW, 0);
	if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
	    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ length, code }) == 0)
		execvp(words[2], words + 2);
	perror(words[2]);
	return 2;
}
