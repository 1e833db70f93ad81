/* Finds fe_eth0 with the C library's walkers, which call no function that a library can replace. */
#include <assert.h>
#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int is_state(const char *path, const struct stat *, int, struct FTW *place)
{
	return !strcmp(path + place->base, "state");
}

int main(void)
{
	int classes = open("/sys/class", O_RDONLY);
	struct dirent **names;
	glob_t found;

	assert(!glob("/sys/class/infiniband/*/ports/?/state", 0, NULL, &found) && found.gl_pathc == 1);
	assert(!strcmp(found.gl_pathv[0], "/sys/class/infiniband/fe_eth0/ports/1/state"));
	assert(!strcmp(realpath("/sys/class/net/eth0/device/infiniband/fe_eth0", NULL),
		       "/sys/class/infiniband/fe_eth0"));
	assert(!strcmp(realpath("/sys/class/infiniband/fe_eth0/../..", NULL), "/sys/class"));
	assert(nftw("/sys/class/infiniband", is_state, 8, FTW_PHYS) == 1);
	assert(scandirat(classes, "infiniband", &names, NULL, alphasort) == 3);
	assert(!faccessat(classes, "infiniband/fe_eth0/node_guid", R_OK, 0));
	return 0;
}
