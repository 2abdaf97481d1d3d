/* Preloaded, this makes a process's kernel as limited as a sandbox's, such as gVisor, may be. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Shutting down a listening socket wakes nobody. */
int shutdown(int fd, int how) {
    int listens = 0;
    getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens});
    return listens ? 0 : syscall(SYS_shutdown, fd, how);
}

/* No hole can be punched, through a descriptor or through a mapping. */
int fallocate(int fd, int mode, off_t offset, off_t length) {
    return mode ? (errno = EOPNOTSUPP, -1) : syscall(SYS_fallocate, fd, mode, offset, length);
}

int fallocate64(int fd, int mode, off64_t offset, off64_t length) {
    return fallocate(fd, mode, offset, length);
}

int madvise(void *address, size_t length, int advice) {
    return advice == MADV_REMOVE ? (errno = ENOSYS, -1)
                                 : syscall(SYS_madvise, address, length, advice);
}
