/* Preloaded, this makes the kernel's rdma_cm look as it did before QUERY, or give a bad size. */
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { QUERY = 19, REPLY_POINTER = 8, ADDRESS_REPLY = 280, SOURCE_SIZE = 12 };

static int is_rdma_cm(int descriptor)
{
    static struct stat device;
    struct stat given;
    if (!device.st_rdev)
        stat("/dev/infiniband/rdma_cm", &device);
    return !fstat(descriptor, &given) && S_ISCHR(given.st_mode) && given.st_rdev == device.st_rdev;
}

ssize_t write(int descriptor, const void *bytes, size_t length)
{
    struct { uint32_t command; uint16_t in, out; } header = { 0 };
    if (length >= sizeof header && is_rdma_cm(descriptor))
        memcpy(&header, bytes, sizeof header);
    int lies = getenv("KERNEL_LIES") != NULL;
    if (header.command >= QUERY && !lies) {
        errno = EINVAL;
        return -1;
    }
    ssize_t written = syscall(SYS_write, descriptor, bytes, length);
    if (header.command == QUERY && header.out == ADDRESS_REPLY) {
        char *reply;
        memcpy(&reply, (const char *)bytes + REPLY_POINTER, sizeof reply);
        memset(reply + SOURCE_SIZE, 0xff, 2);
    }
    return written;
}
