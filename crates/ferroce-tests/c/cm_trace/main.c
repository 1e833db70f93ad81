/* Prints how the connection manager behaves, case by case, in a form that is the same on every run.
 *
 *   cm_trace INTERFACE IPV4 IPV6 [PREFIX...]    the cases whose names start with a PREFIX, or all
 *
 * The addresses are the interface's own. Run it as an unprivileged user.
 */
#include <sys/prctl.h>
#include <signal.h>
#include <sys/wait.h>

#include "trace.h"

enum { MAX_CASES = 512, CASE_SECONDS = 30 };

const char *ipv4, *ipv6, *interface;

static struct entry { const char *name; void (*run)(void); } cases[MAX_CASES];
static int case_count;

void add_case(const char *name, void (*run)(void))
{
	if (case_count == MAX_CASES)
		abort();
	cases[case_count++] = (struct entry){ name, run };
}

static int by_name(const void *left, const void *right)
{
	return strcmp(((const struct entry *)left)->name, ((const struct entry *)right)->name);
}

static bool wanted(const char *name, char **prefixes)
{
	for (char **prefix = prefixes; *prefix; prefix++)
		if (!strncmp(name, *prefix, strlen(*prefix)))
			return true;
	return !*prefixes;
}

/* A process for each case, so that none sees what another left behind. */
static void run_case(const struct entry *entry)
{
	int status;
	printf("== %s\n", entry->name);
	pid_t child = fork();
	if (!child) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		alarm(CASE_SECONDS);
		entry->run();
		exit(0);
	}
	MUST(waitpid(child, &status, 0) != child);
	if (WIFSIGNALED(status))
		say("STOPPED by SIG%s", sigabbrev_np(WTERMSIG(status)));
}

int main(int count, char **arguments)
{
	if (count < 4) {
		fprintf(stderr, "usage: cm_trace INTERFACE IPV4 IPV6 [PREFIX...]\n");
		return 2;
	}
	interface = arguments[1];
	ipv4 = arguments[2];
	ipv6 = arguments[3];
	setlinebuf(stdout);
	qsort(cases, case_count, sizeof *cases, by_name);
	for (int i = 0; i < case_count; i++)
		if (wanted(cases[i].name, arguments + 4))
			run_case(&cases[i]);
	return 0;
}
